def linear_cross_entropy(*args: object) -> None:
    raise NotImplementedError
