def causal_conv1d(*args: object) -> None:
    raise NotImplementedError


def causal_conv1d_update(*args: object) -> None:
    raise NotImplementedError
