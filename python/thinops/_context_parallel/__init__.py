"""Context parallelism: keys and values are gathered, and each rank attends with its share of the
queries. docs/context-parallel.md gives the scheme and its costs.
"""
