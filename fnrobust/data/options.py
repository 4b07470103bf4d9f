"""What a user says about data that could be read in more than one way: the keyword `read`."""

import json
import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InputError, choose, key_and_value


class Ambiguous(InputError):
    """Data that could be read in two ways. The message says how to choose."""


@dataclass(frozen=True, eq=False)
class ReadOptions:
    """The checked entries of `read`.

    Attributes:
        given: What was said of this data.
        inherited: What was said of related data, such as a run's own. It counts where it fits.
        guess: Take the first of two readings, and do not ask. Runs that were stored without `read`
            did so, and must get the same images when they resume.
    """

    given: Mapping[str, Any] = field(default_factory=dict)
    inherited: Mapping[str, Any] = field(default_factory=dict)
    guess: bool = False

    def get(self, key: str) -> Any:
        """What was said under a key, of this data or else of related data."""
        return self.given.get(key, self.inherited.get(key))

    def split_names(self) -> dict[str, str]:
        """The stored split that was chosen as "train", "val" or "test", where one was."""
        keys = {role: f"{role}_split" for role in ("train", "val", "test")}
        return {role: self.given[key] for role, key in keys.items() if key in self.given}

    def without_split_names(self) -> "ReadOptions":
        """For one split, once it has been chosen."""
        given = {key: value for key, value in self.given.items() if not key.endswith("_split")}
        return replace(self, given=given)

    def for_related_data(self) -> "ReadOptions":
        """The same for other data, such as a second source, which they need not fit."""
        return ReadOptions({}, {**self.inherited, **self.given}, self.guess)

    def counting_from_zero(self) -> "ReadOptions":
        """For a format that numbers its classes itself."""
        return replace(self, given={**self.given, "first_label": 0})

    def named_column(self, key: str, where: object, names: Sequence[str]) -> int | None:
        """The place of the column or array that "image" or "label" names, if it names one."""
        wanted = self.get(key)
        if wanted is None:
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
    elif isinstance(read, str):
        pairs = [_assignment(read)]
    elif read is None or isinstance(read, (list, tuple)):
        pairs = [_assignment(text) for text in read or ()]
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


def read_flag(key: str, value: object) -> str:
    """How to say something on the command line, and in Python."""
    in_python = repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return f'--read {shlex.quote(f"{key}={text}")} (in Python, read={{"{key}": {in_python}}})'


def _assignment(text: object) -> tuple[str, str]:
    return key_and_value(text, "--read", "label=true_label")


def _loosely(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _name(text: str) -> str:
    if not text:
        raise ValueError
    return text


def _zero_or_one(text: str) -> int:
    if text not in ("0", "1"):
        raise ValueError
    return int(text)


def _true_or_false(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError
    return text.lower() == "true"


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
    "image": (_name, "a heading, or a column's number counted from 1"),
    "label": (_name, "a heading, or a column's number counted from 1"),
    "first_label": (_zero_or_one, "0 or 1"),
    "label_names": (_true_or_false, "true or false"),
    "pixel_max": (_pixel_max, "the value of white, such as 255 or 4095"),
    "shape": (_shape, "such as 28x28, 32x32x3 or 3x32x32"),
    "train_split": (_name, "the name of a split"),
    "val_split": (_name, "the name of a split"),
    "test_split": (_name, "the name of a split"),
}
"""How each entry is parsed from text, and what it takes."""
