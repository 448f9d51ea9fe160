"""Build tooling, shared by setup.py and the tests' emulator."""
