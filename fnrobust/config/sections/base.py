"""The base classes of sections and parts.

A section's fields are its options. Where a name chooses between parts, each part is a subclass
with only the options that it reads. The docstrings of the fields are the text of the manual.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import pydantic

from ...errors import InputError, unknown
from ...plugins import call_factory, is_factory, load_factory
from .conditions import Condition, where
from .values import Table, find_name, read_value

T = TypeVar("T")
P = TypeVar("P", bound="Part")

Settings = dict[str, Any]
"""The numbers that enter the step as tensors, such as the rate, by name. Before the run each is a
constant or a function of the step's number. Within the step it is a tensor."""

FACTORY = "FILE.py:FACTORY"


class Timing(NamedTuple):
    """What a schedule needs to know of the run."""

    epochs: int
    steps_per_epoch: int
    batch_size: int
    seed: int

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch


class StoredCode(NamedTuple):
    """A factory that the user did not name, but only the stored file at `origin`."""

    name: str
    options: Table
    origin: str


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def section(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass whose fields pydantic validates."""
    config = pydantic.ConfigDict(extra="forbid")
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=config)  # type: ignore[return-value]


@section
class Section:
    """The options under one heading of a configuration."""

    selector: ClassVar[str] = "name"
    """The option that chooses the section's part or model, if it has one."""
    acts_when: ClassVar[Mapping[str, Sequence[Condition]]] = {}
    """For options that need another to be on. A subclass's conditions add to those of its bases."""

    @classmethod
    def conditions(cls, option: str) -> list[Condition]:
        """What must hold for one of its options to act."""
        tables = [vars(base).get("acts_when", {}) for base in reversed(cls.__mro__)]
        return [condition for table in tables for condition in table.get(option, ())]

    def stackable(self) -> tuple[str, ...]:
        """The options in which the runs of a sweep may differ, and still take steps together."""
        return ()

    def with_auto_as(self, **usual: Any) -> Self:
        """A copy with the given values, for those options that it has and that are "auto"."""
        chosen = {
            name: value for name, value in usual.items() if getattr(self, name, None) == "auto"
        }
        return replace(self, **chosen)


@section
class Part(Section):
    """One of the alternatives for a section. Its name is the default of its selector."""

    @classmethod
    def names(cls) -> tuple[str, ...]:
        """The names that choose this part, as messages show them."""
        return (getattr(cls, cls.selector),)

    @classmethod
    def match(cls, text: str) -> str | None:
        """The name as it is stored, if `text` chooses this part."""
        return find_name(cls.names(), text)

    def __post_init__(self) -> None:
        name = getattr(self, self.selector)
        if self.match(name) != name:
            raise InputError(
                f"{name!r} is another part than {type(self).__name__}, with other options. Choose "
                "it with the overrides of config.load."
            )


@section
class MayNameCode(Section):
    """A section that can name a factory, and so must remember whether the user did."""

    stored: StoredCode | None = field(default=None, compare=False, repr=False)


@section
class Factory(Part, MayNameCode):
    """A part that the user's own code makes."""

    returns: ClassVar[tuple[Any, str]]
    """The type of what the factory must return, and that type in words."""

    options: Table = field(default_factory=dict)
    """Keywords for a factory."""

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return (FACTORY,)

    @classmethod
    def match(cls, text: str) -> str | None:
        return text.strip() if is_factory(text) else None

    def call(self, *arguments: Any) -> Any:
        """Call the factory, and check what it returns."""
        name = getattr(self, self.selector)
        result = call_factory(name, *arguments, options=self.options)
        kind, wanted = self.returns
        if not isinstance(result, kind):
            raise InputError(f"{name} must return {wanted}, but gave {type(result).__name__}.")
        return result

    def load(self, sample: Any) -> Callable[[Any], Any]:
        """The factory, checked on `sample`, as a function that reads no file and so compiles."""
        self.call(sample)
        factory, options = load_factory(getattr(self, self.selector)), self.options
        return lambda argument: factory(argument, **options)


def entries(table: str, **kinds: Any) -> pydantic.AfterValidator:
    """For `Annotated[Table, …]`: the table may hold only these entries, of these types."""

    def read(given: Table) -> Table:
        values = {}
        for name, value in given.items():
            if name not in kinds:
                raise unknown(f"entry of {table},", name, kinds)
            values[name] = read_value(f"{table}.{name}", kinds[name], value)
        return values

    return pydantic.AfterValidator(read)


def chooses(key: str, parts: Sequence[type[P]], test: Callable[[type[P]], bool]) -> Condition:
    """The option `key` names one of those parts that pass the test."""
    passing = [part for part in parts if test(part)]
    failing = [part for part in parts if not test(part)]
    wording = f"is {_either(passing)}"
    if 2 * len(failing) < len(passing):  # The exceptions are much quicker to read.
        wording = f"is not {_either(failing)}"
    return where(key, lambda name: any(part.match(name) for part in passing), wording)


def _either(parts: Sequence[type[Part]]) -> str:
    return " or ".join(name for part in parts for name in part.names()).replace(
        FACTORY, "a factory"
    )
