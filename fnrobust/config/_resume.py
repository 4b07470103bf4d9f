"""The configuration that a run stored, and what a command may change about it."""

from dataclasses import replace

from ..errors import InputError
from ..models.published.hub import is_hub
from ..runs import Experiment
from ..runs.resuming.identity import check_options
from ..runs.storage.folder import CONFIG
from ..runs.storage.remote import is_remote, joined, local_path, read_file, staging
from ._former import FORMER_BEHAVIOUR, FORMER_DEFAULTS, FORMER_RECIPES, GUESSED
from ._record import BY_FLAG
from .layers import Layer, Values, merge, read, to_values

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


def inherited(saved: list[Layer], *, own: bool = True) -> Layer:
    """The former defaults that a run has. Unless it is the caller's `own`, it is a sibling."""
    stored = {key: value for layer in saved for key, value in layer.values.items()}
    former = FORMER_DEFAULTS | FORMER_BEHAVIOUR
    values = {key: value for key, value in former.items() if stored.get(key) == value}
    if own and stored.get("data.guess"):
        values |= {key: stored[key] for key in GUESSED if key in stored}
    return Layer(values, is_default=True)


def as_begun(layers: list[Layer], saved: list[Layer], *, own: bool = True) -> list[Layer]:
    """A command's layers, in which defaults and recipes mean what they did when the run began."""
    stored = saved[-1].values if saved else {}
    former = {k: v for k, v in FORMER_RECIPES.items() if saved and stored.get(k) == v}
    begun = str(stored.get("model.name"))
    layers = [  # A model on the Hub stays at the revision that the run began with.
        layer._replace(values={**layer.values, "model.name": begun})
        if is_hub(begun) and begun.startswith(f"{layer.values.get('model.name')}@")
        else layer
        for layer in layers
    ]
    recipes = [place for place, layer in enumerate(layers) if layer.is_recipe]
    if recipes:
        layers.insert(recipes[-1] + 1, Layer(former, is_recipe=True))
    return [inherited(saved, own=own), *layers]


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
