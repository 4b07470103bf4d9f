def pack() -> None:
    raise NotImplementedError
