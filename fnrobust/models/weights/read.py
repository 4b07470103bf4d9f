"""Reading weights from a file that anyone may have written. No code in the file is ever run."""

from os import PathLike
from pathlib import Path

from ...errors import InputError
from ...tree.types import Weights
from ..lora import merged
from ._state_dicts import read_state_dict
from .files import CHECKPOINT_KEY, is_safetensors, read_description, read_safetensors, split_ema
from .programs import refuse_program
from .references import references_in


def read_weights(path: str | PathLike[str], *, ema: bool | None = None) -> Weights:
    """The tensors in a safetensors or `torch.save` file, with their names as they stand.

    A pickle may be a flat dictionary, or hold one under `model_state_dict`, `model`,
    `state_dict`, `net`, `state_dict_ema` or `model_ema`, or under any other key if there is only
    one. It is read with `weights_only=True`. Objects beside the weights, such as a loss, a
    `partial` or NumPy values, are skipped without being built. A checkpoint of fnrobust comes
    with the frozen tensors that it refers to, and with its adapters merged.

    Args:
        ema: Take the averaged weights, or the live ones. By default the live ones, unless the
            file has no others or is a checkpoint whose averaged weights did better.
    """
    path = Path(path)
    refuse_program(path)
    weights = _from_safetensors(path, ema) if is_safetensors(path) else read_state_dict(path, ema)
    if not weights:
        kind = {None: "weights", True: "averaged (EMA) weights", False: "live weights"}[ema]
        raise InputError(f"{path} holds no dictionary of {kind}.")
    return weights


def _from_safetensors(path: Path, ema: bool | None) -> Weights | None:
    tensors, metadata = read_safetensors(path)
    prefers_ema = False
    if CHECKPOINT_KEY in metadata:
        description = read_description(path, metadata)
        tensors, references = references_in(description, path).taken_from_run(tensors, path)
        tensors = references.completed(tensors, path)
        # A module that was given as an object has no spec, so its run notes the rank in `info`.
        model = description.get("spec") or description.get("info")
        if isinstance(model, dict) and model.get("lora"):
            tensors = merged(tensors)
        prefers_ema = bool(description.get("prefer_ema"))
    live, averaged = split_ema(tensors)
    if ema is None:
        ema = averaged is not None and (prefers_ema or not live)
    return averaged if ema else live
