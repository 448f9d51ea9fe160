def FusedCrossEntropyLoss(*args: object) -> None:
    raise NotImplementedError


def FusedLinearCrossEntropyLoss(*args: object) -> None:
    raise NotImplementedError
