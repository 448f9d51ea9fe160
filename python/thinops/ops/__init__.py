"""The operations behind the public functions. Private."""
