"""Former names, until their users have moved."""

from ..weights.hub import Repository


def is_hub(name: object) -> bool:
    return isinstance(name, str) and Repository.parse(name) is not None


def short(name: str) -> str:
    return Repository(name[3:]).short_name
