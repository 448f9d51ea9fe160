"""Other libraries' signatures on top of thinops.

Each module here has a `SERVES` table: {the other library's module: {attribute: object}}.
"""
