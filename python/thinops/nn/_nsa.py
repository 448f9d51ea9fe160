def NativeSparseAttention(*args: object) -> None:
    raise NotImplementedError
