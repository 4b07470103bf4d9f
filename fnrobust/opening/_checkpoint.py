"""Opening a checkpoint of fnrobust as the model that was trained."""

import json
from dataclasses import replace
from typing import Any

from torch import nn

from .. import models
from ..errors import InputError, reading
from ..models.origins import Origin, PythonModel, Timm, Torchvision, parse_origin
from ..models.weights.positions import fit_positions
from ..runs import Checkpoint
from ..runs.storage.folder import METRICS
from ..runs.storage.remote import joined, read_file
from ._types import ModelSource, OpenedModel


def open_checkpoint(source: ModelSource, checkpoint: Checkpoint) -> OpenedModel:
    """The checkpoint's weights, in the caller's model or else in the one that it records."""
    flags = {
        "--classes": source.classes,
        "--normalization": source.normalization,
        "--option": source.options,
    }
    for flag, value in flags.items():
        if value:
            raise InputError(f"{flag} is for foreign weights. A checkpoint carries its own.")
    origin = source.origin
    if origin is None and source.run is not None and source.run.architecture is not None:
        origin = PythonModel.of(source.run.architecture)
    module = checkpoint.module(
        ema=source.ema, model=_model_to_fill(origin, checkpoint), trust_code=source.trust_code
    )
    if origin is None:
        assert checkpoint.spec is not None
        origin = parse_origin(checkpoint.spec.name)
        # Only these libraries build a transformer for one size of image.
        if source.size is not None and isinstance(origin, (Timm, Torchvision)):
            module = _for_other_size(module, replace(checkpoint.spec, size=source.size, lora=0))
    return OpenedModel(
        module=module,
        preprocess=replace(checkpoint.preprocess, size=source.size or checkpoint.preprocess.size),
        classes=tuple(checkpoint.classes),
        origin=origin,
        weights=_weights_in_words(checkpoint, source.ema),
        info=dict(checkpoint.info),
        history=_read_history(source.run_folder) if source.run_folder else [],
    )


def _model_to_fill(origin: Origin | None, checkpoint: Checkpoint) -> str | nn.Module | None:
    """What `Checkpoint.module` takes as its `model`."""
    if not isinstance(origin, PythonModel):
        return origin.name if origin else None
    module, weights = origin.copy(), checkpoint.weights
    if "normalize.mean" in weights and "normalize.mean" not in dict(module.named_buffers()):
        # The run put a normalisation in front of the module.
        mean, std = weights["normalize.mean"], weights["normalize.std"]
        return models.Normalized(module, mean.flatten().tolist(), std.flatten().tolist())
    return module


def _for_other_size(module: nn.Module, spec: models.ModelSpec) -> nn.Module:
    resized = models.create_model(spec, seed=0)
    return models.load_weights(resized, fit_positions(module.state_dict(), resized)).eval()


def _weights_in_words(checkpoint: Checkpoint, ema: bool | None) -> str:
    kind = "EMA" if checkpoint.uses_ema(ema) else "live"
    words = f"{kind} weights of {checkpoint.location or 'a checkpoint'}"
    epoch = checkpoint.info.get("epoch")
    return words if epoch is None else f"{words}, epoch {epoch}"


def _read_history(folder: str) -> list[dict[str, Any]]:
    log = joined(folder, METRICS)
    with reading(log, "a whole log (delete it, or mend it with train --resume)"):
        lines = (read_file(log) or b"").splitlines()
        rows = [json.loads(line) for line in lines if line.strip()]
        return [{**row, "epoch": int(row["epoch"])} for row in rows]
