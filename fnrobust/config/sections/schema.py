"""The whole configuration, and its options under their dotted names, such as `train.epochs`."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from functools import cache
from typing import Annotated, Any, NamedTuple, get_type_hints

import pydantic

from ...errors import InputError
from ...plugins import is_factory
from .attack import ATTACKS, Apgd, Attack, NoAttack
from .base import MayNameCode, Part, Section, chooses
from .conditions import Condition
from .data import Augment, Data
from .model import Model
from .objective import OBJECTIVES, Adversarial
from .objective_base import Objective
from .optimizer import OPTIMIZERS, Muon
from .optimizer_base import Optimizer
from .perturbation import PERTURBATIONS, NoPerturbation, Perturbation
from .preconditioner import PRECONDITIONERS, NoPreconditioner, Preconditioner
from .run import Execution, Output, Train
from .schedule import Ema, Schedule
from .threat import THREATS, NamedThreat, Threat
from .validation import METRICS, VALIDATIONS, AnnealValidation, Metrics, NoMetrics, Validation
from .values import Names, Table

Values = dict[str, Any]
"""Values of options, by their dotted names."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """All the sections. One with a `name` has only the options of the part that this chooses."""

    train: Train = Train()
    data: Data = Data()
    augment: Augment = Augment()
    model: Model = Model()
    threat: Threat = NamedThreat()
    attack: Attack = Apgd()
    objective: Objective = Adversarial()
    optimizer: Optimizer = Muon()
    schedule: Schedule = Schedule()
    perturbation: Perturbation = NoPerturbation()
    preconditioner: Preconditioner = NoPreconditioner()
    ema: Ema = Ema()
    validation: Validation = AnnealValidation()
    metrics: Metrics = NoMetrics()
    execution: Execution = Execution()
    output: Output = Output()

    @property
    def is_attacked(self) -> bool:
        """Whether training has an attack."""
        return not isinstance(self.attack, NoAttack)


SECTIONS: dict[str, type[Section]] = {each.name: type(each.default) for each in fields(Config)}  # type: ignore[misc]
"""The class of each section, or of its default part."""

PARTS: dict[str, Sequence[type[Part]]] = {
    "threat": THREATS,
    "attack": ATTACKS,
    "objective": OBJECTIVES,
    "optimizer": OPTIMIZERS,
    "perturbation": PERTURBATIONS,
    "preconditioner": PRECONDITIONERS,
    "validation": VALIDATIONS,
    "metrics": METRICS,
}
"""The sections in which a name chooses a part."""


class Option(NamedTuple):
    kind: Any
    default: Any


class OwnPart(NamedTuple):
    """A factory's name, with its keywords."""

    name: str
    options: Table


def classes_of(section: str) -> Sequence[type[Section]]:
    return PARTS.get(section, [SECTIONS[section]])


def selector_key(section: str) -> str:
    """The option that chooses the section's part, or that names the model."""
    return f"{section}.{SECTIONS[section].selector}"


SECTIONS_WITH_CODE = [
    section
    for section in SECTIONS
    if any(issubclass(each, MayNameCode) for each in classes_of(section))
]
"""Those whose selector may name a factory. Its keywords are in the section's `options`."""


def _options_of(section: str, cls: type[Section]) -> dict[str, Option]:
    """The options of one class, by their dotted names."""
    kinds = get_type_hints(cls)
    found = {}
    for each in fields(cls):
        if each.name != "stored":  # That of `MayNameCode`, which no user sets.
            found[f"{section}.{each.name}"] = Option(kinds[each.name], _default_of(each))
    return found


def _default_of(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


OPTIONS_OF = {cls: _options_of(section, cls) for section in SECTIONS for cls in classes_of(section)}
"""The options of each section's or part's class."""


@cache
def all_options() -> dict[str, Option]:
    """Every option of every part. Parts that share an option agree on its type."""
    found: dict[str, Option] = {}
    for section, default in SECTIONS.items():
        for cls in [default, *classes_of(section)]:
            for key, option in OPTIONS_OF[cls].items():
                found.setdefault(key, option)
        if section in PARTS:
            key = selector_key(section)
            found[key] = found[key]._replace(kind=Annotated[str, _names_in(PARTS[section])])
    return found


def _names_in(parts: Sequence[type[Part]]) -> Names:
    def match(text: str) -> str | None:
        for part in parts:
            if name := part.match(text):
                return name
        return None

    return Names(tuple(name for part in parts for name in part.names()), match)


def chosen_class(section: str, values: Mapping[str, Any]) -> type[Section]:
    """The class of the section, or of the part that `values` choose for it."""
    name = values.get(selector_key(section))
    if section not in PARTS or name is None:
        return SECTIONS[section]
    return next(part for part in PARTS[section] if part.match(name))


@cache
def has_option(key: str) -> Condition:
    """The chosen part is one of those that have this option."""
    section = key.partition(".")[0]
    return chooses(selector_key(section), PARTS[section], lambda part: key in OPTIONS_OF[part])


class Resolved(NamedTuple):
    """Which options act.

    Attributes:
        acting: Each option that acts, with the value that was given, or else its default.
        idle: Each other option, with the first of its conditions that does not hold.
    """

    acting: Values
    idle: dict[str, Condition]


def resolve(given: Mapping[str, Any]) -> Resolved:
    """An option acts if the chosen part has it, and the conditions of its class hold."""
    options = all_options()
    values = {key: given.get(key, option.default) for key, option in options.items()}
    idle: dict[str, Condition] = {}

    def check(key: str, conditions: Sequence[Condition]) -> None:
        for condition in conditions:
            if not condition.holds(values):
                idle[key] = condition
                values[key] = options[key].default  # So that it turns no other option on.
                return

    # The names come first, because one that is idle gives way to the default part.
    selectors = [selector_key(section) for section in PARTS]
    for key in selectors:
        section, _, name = key.partition(".")
        check(key, chosen_class(section, values).conditions(name))
    classes = {section: chosen_class(section, values) for section in SECTIONS}
    for key in options:
        section, _, name = key.partition(".")
        own = OPTIONS_OF[classes[section]]
        if key not in own:
            check(key, [has_option(key)])
        elif key not in selectors:
            values[key] = given.get(key, own[key].default)
            check(key, classes[section].conditions(name))
    return Resolved({key: value for key, value in values.items() if key not in idle}, idle)


def from_values(given: Mapping[str, Any]) -> Config:
    """The configuration with those of the given values that act."""
    acting = resolve(given).acting
    sections = {}
    for section in SECTIONS:
        cls = chosen_class(section, acting)
        own = {key.partition(".")[2]: acting[key] for key in OPTIONS_OF[cls] if key in acting}
        sections[section] = _construct(cls, own)
    return Config(**sections)


def _construct(cls: type[Section], keywords: dict[str, Any]) -> Any:
    try:
        return cls(**keywords)
    except pydantic.ValidationError as error:  # pydantic wraps what the class's own checks raise.
        first = error.errors()[0]
        raise InputError(str(first.get("ctx", {}).get("error", error))) from None


def to_values(config: Config) -> Values:
    """Every option that acts."""
    given = {}
    for section in SECTIONS:
        instance = getattr(config, section)
        for each in fields(instance):
            given[f"{section}.{each.name}"] = getattr(instance, each.name)
    return resolve(given).acting


def updated(config: Config, changes: Mapping[str, Any]) -> Config:
    """A configuration with other values. Changes to idle options are left out."""
    return from_values({**to_values(config), **changes})


def own_parts(config: Config) -> dict[str, OwnPart]:
    """The factories that act, by the option that names each."""
    values = to_values(config)
    found = {}
    for section in SECTIONS_WITH_CODE:
        key = selector_key(section)
        if is_factory(values.get(key)):
            found[key] = OwnPart(values[key], values[f"{section}.options"])
    return found
