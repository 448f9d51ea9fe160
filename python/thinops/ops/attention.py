def attention(*args: object) -> None:
    raise NotImplementedError
