"""Other libraries' signatures on top of thinops.

Each module here has a `SERVES` table: {the other library's module: {attribute: object}}. One that
sets `REPLACES = False` only fills in names that an installed library lacks. A package for which a
`__version__` is served also gets a distribution.
"""
