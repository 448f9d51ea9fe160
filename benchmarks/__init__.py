"""Benchmarks of each family of operations: `python -m benchmarks --help`."""
