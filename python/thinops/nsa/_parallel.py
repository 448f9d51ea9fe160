def parallel_nsa(*args: object) -> None:
    raise NotImplementedError
