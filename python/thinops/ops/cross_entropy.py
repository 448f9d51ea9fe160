def cross_entropy(*args: object) -> None:
    raise NotImplementedError
