"""Naive PyTorch versions of the operations, for tests and for readers. Private.

They compute in the dtype of their inputs. No operation falls back to them.
"""
