"""What a user says about data that could be read in more than one way: the keyword `read`."""

import json
import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InputError, choose


class Ambiguous(InputError):
    """Data that could be read in two ways. The message says how to choose."""


@dataclass(frozen=True, eq=False)
class ReadOptions:
    """The checked entries of `read`.

    Attributes:
        given: What was said of this data.
        inherited: What was said of related data, such as a run's own. It counts where it fits.
        guess: Read as the runs that were stored before `read` existed, which never asked.
    """

    given: Mapping[str, Any] = field(default_factory=dict)
    inherited: Mapping[str, Any] = field(default_factory=dict)
    guess: bool = False

    def get(self, key: str) -> Any:
        return self.given.get(key, self.inherited.get(key))

    def for_related_data(self) -> "ReadOptions":
        return ReadOptions({}, {**self.inherited, **self.given}, self.guess)

    def counting_from_zero(self) -> "ReadOptions":
        """For a format that numbers its classes itself."""
        return replace(self, given={**self.given, "first_label": 0})

    def named_column(self, key: str, where: object, names: Sequence[str]) -> int | None:
        """The place of the column or array that "image" or "label" names, if it names one."""
        if (wanted := self.get(key)) is None:
            return None
        for spelling in (str, _loosely):
            spelt = [spelling(name) for name in names]
            if spelt.count(spelling(wanted)) == 1:
                return spelt.index(spelling(wanted))
        if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            return int(wanted) - 1
        if key in self.given:
            shown = ", ".join(names[:20]) + (", …" if len(names) > 20 else "")
            raise InputError(f"{where} has no single column or array {wanted!r}. It has: {shown}.")
        return None


Read = Mapping[str, Any] | Iterable[str] | ReadOptions | None
"""A dictionary, or texts such as "label=true_label"."""

NO_OPTIONS = ReadOptions()


def read_options(read: Read) -> ReadOptions:
    return read if isinstance(read, ReadOptions) else ReadOptions(checked_read(read))


def checked_read(read: Any) -> dict[str, Any]:
    """The entries of `read`, as plain values that a configuration or a checkpoint can hold."""
    if isinstance(read, Mapping):
        pairs = list(read.items())
    elif read is None or isinstance(read, (str, list, tuple)):
        pairs = [_assignment(text) for text in ([read] if isinstance(read, str) else read or ())]
    else:
        raise InputError(f"read must be a dictionary, but is a {type(read).__name__}.")
    entries: dict[str, Any] = {}
    for key, value in pairs:
        name = str(key).strip().lower().replace("-", "_")
        parse, wording = choose("key of --read", name, _KEYS)
        if name in entries:
            raise InputError(f"--read {name} is given twice.")
        try:
            entries[name] = parse(str(value).strip())
        except ValueError:
            raise InputError(f"--read {name} must be {wording}, but is {value!r}.") from None
    return entries


def flag(key: str, value: object) -> str:
    """How to say something on the command line, and in Python."""
    in_python = repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return f'--read {shlex.quote(f"{key}={text}")} (in Python, read={{"{key}": {in_python}}})'


def _assignment(text: object) -> tuple[str, str]:
    key, equals, value = str(text).partition("=")
    if not equals:
        raise InputError(f"Write --read as KEY=VALUE, such as label=true_label, not {text!r}.")
    return key, value


def _loosely(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _column(text: str) -> str:
    if not text:
        raise ValueError
    return text


def _pixel_max(text: str) -> int | float:
    number = float(text)
    if not 0 < number < math.inf:
        raise ValueError
    return int(number) if number.is_integer() else number


def _shape(text: str) -> str:
    if not re.fullmatch(r"[(\[]?[1-9]\d*( *[x×,] *[1-9]\d*){1,2}[)\]]?", text.lower()):
        raise ValueError
    return "x".join(re.findall(r"\d+", text))


_KEYS: dict[str, tuple[Callable[[str], Any], str]] = {
    "image": (_column, "a heading, or a column's number counted from 1"),
    "label": (_column, "a heading, or a column's number counted from 1"),
    "first_label": (("0", "1").index, "0 or 1"),
    "label_names": (lambda text: bool(("false", "true").index(text.lower())), "true or false"),
    "pixel_max": (_pixel_max, "the value of white, such as 255 or 4095"),
    "shape": (_shape, "such as 28x28, 32x32x3 or 3x32x32"),
}
"""How each entry is parsed from text, and what it takes."""
