def ShortConvolution(*args: object) -> None:
    raise NotImplementedError
