"""A byte-level language model. `python -m examples.train --help` lists its options."""
