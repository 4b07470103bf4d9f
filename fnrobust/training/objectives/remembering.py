from .memory import memory_bytes, replays_of  # noqa: F401
