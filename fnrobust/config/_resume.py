"""The configuration that a run stored, and what a command may change about it."""

from dataclasses import replace

from .._errors import InputError
from .._factories import is_factory
from ..runs import Experiment
from ..runs._folder import CONFIG
from ..runs._identity import check_options
from ..runs._remote import is_remote, joined, local_path, read_file, staging
from ..runs._trust import authorise
from ._load import EARLIER, Layer, Values, merge, read, to_values
from ._record import BY_FLAG
from ._schema import PARTS
from ._values import table_entry

_OF_THE_OPTIMISER = ("optimizer.", "schedule.")


def saved_layers(out: str) -> list[Layer]:
    """The configuration of the run in `out`, or nothing if there is none."""
    folders = [out, str(staging(out))] if is_remote(out) else [str(local_path(out))]
    for location in (joined(folder, CONFIG) for folder in folders):
        if (content := read_file(location)) is not None:
            layers = read(content, location)
            if layers[-1].values.get("execution.cuda_graph") is True:
                del layers[-1].values["execution.cuda_graph"]  # This machine decides anew.
            return [layer._replace(stored_at=location) for layer in layers]
    return []


def inherited(saved: list[Layer]) -> Layer:
    """What a run keeps though it is resumed from a recipe or file that came before the option."""
    return Layer({k: v for layer in saved for k, v in layer.values.items() if k in EARLIER})


def check_trust(layers: list[Layer], trust_code: bool) -> None:
    """Refuse the code that only a stored file asks for."""
    for key, table in PARTS.items():
        name, origin, options = None, None, {}
        for values, _, stored_at in layers:
            name, origin = (values[key], stored_at) if key in values else (name, origin)
            for each, value in values.items() if stored_at else ():
                entry = table_entry(each)
                if each == table or (entry and entry[0] == table):
                    options = {**options, entry[1]: value} if entry else value
        if origin is not None and is_factory(name):
            authorise(str(name), options, origin, trust_code=trust_code)


def resuming(
    experiment: Experiment, saved: list[Layer], flags: Values, out: str, reset_optimizer: bool
) -> Experiment:
    """The experiment, which may now differ from the run in `out` only as the flags allow."""
    record = experiment.record
    assert record is not None
    free = {key for key in record.free if key in flags or key not in BY_FLAG}
    if reset_optimizer:
        free |= {key for key in record.options if key.startswith(_OF_THE_OPTIMISER)}
    if saved:
        try:
            before = to_values(merge(saved))
        except InputError as error:
            raise InputError(f"In {saved[-1].stored_at}: {error}") from None
        check_options(before, record.options, free, out)
    return replace(experiment, record=record._replace(free=frozenset(free)))
