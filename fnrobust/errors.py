"""The kinds of failure, and the checks that most modules share."""

import difflib
import importlib
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

_SYSTEM_PACKAGES = {
    "ffcv": " (after: apt-get install libopencv-dev libturbojpeg0-dev libgl1 pkg-config)"
}

OTHER_TASKS = (
    "To evaluate a model that chooses no single class, give --goal multi-label, --goal "
    "regression:TOLERANCE, or a goal of your own."
)
"""The end of a refusal of labels or outputs that are not a classifier's."""

_MALFORMED = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def printable(text: object, *, lines: bool = False) -> str:
    """Text whose control characters are written out, so that a terminal does not obey them.

    Args:
        lines: Keep line feeds.
    """
    kept = "\n" if lines else ""
    return "".join(repr(c)[1:-1] if _is_control(c) and c not in kept else c for c in str(text))


def _is_control(character: str) -> bool:
    # Joiners and wide spaces belong to ordinary writing, though Python calls them unprintable.
    return not (character.isprintable() or character in "\u00a0\u200c\u200d\u3000")


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage(), lines=True), None
    return True


logging.getLogger("fnrobust").addFilter(_made_printable)


class _PrintableError(Exception):
    """Messages quote names from users' files, and end up on a terminal."""

    def __str__(self) -> str:
        return printable(super().__str__(), lines=True)


class InputError(_PrintableError, ValueError):
    """A mistake in what the user gave. The command line exits with status 2."""


class RunError(_PrintableError, RuntimeError):
    """Work that began and could not finish. The command line exits with status 1."""


def first_line(error: object) -> str:
    """The first line of an error's text, or nothing if it has none."""
    return str(error).strip().partition("\n")[0]


def key_and_value(text: object, what: str, example: str) -> tuple[str, str]:
    """The two sides of KEY=VALUE. `what` and `example` are for the message."""
    key, equals, value = (part.strip() for part in str(text).partition("="))
    if not (key and equals):
        raise InputError(f"Write {what} as KEY=VALUE, such as {example}, not {text!r}.")
    return key, value


class GateError(_PrintableError):
    """A figure that is below `fail_under`, or cannot be trusted. The command exits with status 3.

    Attributes:
        report: The finished report, whose files have been written.
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest match."""
    names = sorted(known)
    message = f"Unknown {what} {name!r}."
    if near := difflib.get_close_matches(name.lower(), names, n=1):
        message += f" Did you mean {near[0]!r}?"
    if 0 < len(names) <= 20:
        message += f" Choose from: {', '.join(names)}."
    return InputError(message)


def choose(what: str, name: str, table: Mapping[str, T]) -> T:
    """Look `name` up in a table with lower-case keys, whatever its own letter case."""
    if name.lower() not in table:
        raise unknown(what, name, table)
    return table[name.lower()]


def check_range(
    name: str,
    value: object,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
) -> None:
    """Refuse a number that is out of bounds or not finite.

    Tensors and None pass: reading a tensor would synchronise, and fail under compile or vmap.
    """
    if not isinstance(value, (int, float)):
        return
    if at_least <= value <= at_most and above < value < below:
        return
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    wanted = " and ".join(f"{k} {v:g}" for k, v in bounds.items() if math.isfinite(v))
    raise InputError(f"{name} must be {wanted or 'finite'}, but is {value}.")


def check_format(what: object, version: object, newest: int) -> None:
    """Refuse something stored that a later release wrote."""
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{what} has the format version {version!r}, which is not one.")
    if version > newest:
        raise InputError(
            f"{what} has format {version}, and this fnrobust reads up to {newest}. "
            "Upgrade fnrobust."
        )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which could not be imported ({error}). "
            f"Run: pip install 'fnrobust[{extra}]'" + _SYSTEM_PACKAGES.get(extra, "")
        ) from error


@contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """Turn a failure to parse a JSON file in the block, or to find its fields, into a message."""
    try:
        yield
    except InputError:
        raise
    except _MALFORMED as error:
        raise InputError(f"{path} is not {kind}: {error!r}") from error
