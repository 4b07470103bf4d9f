"""Conditions for options that act only beside another, as `data.ratio` does with `data.second`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Condition(NamedTuple):
    """A test of the values of some options.

    Attributes:
        keys: The dotted names of the options, whose values `test` takes in this order.
        wording: Completes the sentence "It acts only when …".
    """

    keys: tuple[str, ...]
    test: Callable[..., bool]
    wording: str

    def holds(self, values: Mapping[str, Any]) -> bool:
        return self.test(*(values[key] for key in self.keys))


def where(key: str, test: Callable[[Any], bool], wording: str) -> Condition:
    """The value of one option passes a test."""
    return Condition((key,), test, f"{key} {wording}")


def one_of(key: str, *allowed: Any) -> Condition:
    """An option has one of these values."""
    listed = " or ".join(str(value).lower() for value in allowed)
    return where(key, lambda value: value in allowed, f"is {listed}")


def is_set(*keys: str) -> Condition:
    """At least one of these options is something other than false, 0, empty or none."""

    def test(*values: Any) -> bool:
        return any(value and value != "none" for value in values)

    return Condition(keys, test, f"{' or '.join(keys)} is set")


def is_not_set(key: str) -> Condition:
    return where(key, lambda value: not value, "is not set")


ATTACKED = is_set("attack.name")
"""Training has an attack."""
