"""What a command may change about a run that it resumes."""

from .._errors import InputError
from ..runs._folder import CONFIG
from ..runs._remote import is_remote, joined, local_path, read_file, staging
from ._load import Layer, merge, read, to_values
from ._schema import Config

_FREE = (
    "execution.",
    "output.",
    "train.epochs",
    "validation.batch_size",
    "data.workers",
    "data.skip_unreadable",
    # The state holds a fingerprint of the training data, so that it may move.
    "data.source",
)


def saved_layers(out: str) -> list[Layer]:
    """The configuration of the run in `out`, or nothing if there is none."""
    folders = [out, str(staging(out))] if is_remote(out) else [str(local_path(out))]
    for location in (joined(folder, CONFIG) for folder in folders):
        if (content := read_file(location)) is not None:
            return read(content, location)
    return []


def check_unchanged(saved: list[Layer], config: Config, out: str) -> None:
    before, now = to_values(merge(saved)), to_values(config)
    changes = [
        f"{key} is {now[key]}, but was {before[key]}"
        for key in now
        if key in before and now[key] != before[key] and not key.startswith(_FREE)
    ]
    if changes:
        raise InputError(
            f"Cannot resume {out} with other settings: {'; '.join(changes[:5])}. To start a new "
            f"run from its weights, use --set model.weights={joined(out, 'last.safetensors')}."
        )
