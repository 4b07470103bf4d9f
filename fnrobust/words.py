"""Small pieces of text: numbers with their nouns, lists of names, and typed values."""

import tomllib
from collections.abc import Sequence
from typing import Any


def plural(count: float, noun: str) -> str:
    """The form of a noun that goes with a count: "class" for 1, and "classes" for any other."""
    if count == 1:
        return noun
    if noun.endswith(("s", "x", "ch", "sh")) and not noun.endswith("epoch"):
        return f"{noun}es"
    if noun.endswith("y") and not noun.endswith(("ay", "ey", "oy")):
        return f"{noun[:-1]}ies"
    return f"{noun}s"


def counted(count: float, noun: str) -> str:
    """Such as "1 image" or "10,000 images"."""
    return f"{count:,} {plural(count, noun)}"


def some_of(names: Sequence[str], most: int = 6) -> str:
    """The first few names, such as "a, b and 3 more"."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def toml_or_text(typed: str) -> Any:
    """What someone typed as a value: a number, a list or the like in TOML, or else plain text."""
    try:
        return tomllib.loads(f"value = {typed}")["value"]
    except (ValueError, RecursionError):
        return typed


def in_words(names: Sequence[str]) -> str:
    """Each name once, as in "a, b and c"."""
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last
