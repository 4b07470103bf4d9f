"""What a command may change about a run that it resumes."""

from .._errors import InputError
from ..runs._folder import CONFIG
from ..runs._remote import is_remote, joined, local_path, read_file, staging
from ._load import Layer, Values, merge, read, to_values
from ._schema import Config

_FREE = (
    "execution.",
    "output.",
    "validation.batch_size",
    "data.workers",
    "data.skip_unreadable",
    # The state holds fingerprints of the data, so that it may move.
    "data.source",
    "data.second",
)
_BY_FLAG = ("train.epochs", "output.keep_best", "output.snapshot_every", "execution.batch_norm")
"""Free, but only on purpose: a file's value may be one that a flag overrode at the start."""


def saved_layers(out: str) -> list[Layer]:
    """The configuration of the run in `out`, or nothing if there is none."""
    folders = [out, str(staging(out))] if is_remote(out) else [str(local_path(out))]
    for location in (joined(folder, CONFIG) for folder in folders):
        if (content := read_file(location)) is not None:
            layers = read(content, location)
            if layers[-1].values.get("execution.cuda_graph") is True:
                del layers[-1].values["execution.cuda_graph"]  # This machine decides anew.
            return layers
    return []


def check_unchanged(saved: list[Layer], config: Config, flags: Values, out: str) -> None:
    def is_free(key: str) -> bool:
        return key in flags if key in _BY_FLAG else key.startswith(_FREE) or key == "data.val"

    before, now = to_values(merge(saved)), to_values(config)
    changes = [
        f"{key} is {now[key]}, but was {before[key]}"
        for key in now
        if key in before and now[key] != before[key] and not is_free(key)
    ]
    if changes:
        raise InputError(
            f"Cannot resume {out} with other settings: {'; '.join(changes[:5])}. Repeat the "
            "flags that it began with. Only a flag can change its length. To start a new run "
            f"from its weights, use --weights {joined(out, 'last.safetensors')}."
        )
