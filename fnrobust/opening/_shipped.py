"""Opening a file that holds a whole model."""

import json
from dataclasses import replace

from .. import models
from ..data import Preprocess
from ..errors import InputError, reading
from ..models.origins import EXPORT_DESCRIPTION, EXPORT_PROGRAM, Shipped
from ..models.shipped import Loaded
from ._types import ModelSource, OpenedModel

_TRIAL_SIZE = (32, 32)  # If neither the file nor the images have one.


def open_shipped(source: ModelSource, origin: Shipped, images: Preprocess) -> OpenedModel:
    """Its size is the caller's, or that of its input, or its export's, or else the images'."""
    if source.weights is not None or source.options:
        raise origin.refusal()
    trial_shape = (images.channels, *(source.size or images.size or _TRIAL_SIZE))
    loaded = origin.load(trial_shape, trust_code=source.trust_code)
    exported, classes = _exported_with(origin, loaded)
    if exported is not None and source.normalization is not None:
        raise InputError(f"{origin.name} normalises its own input. Leave out --normalization.")

    channels, height, width = loaded.signature.image_shape
    own_size = (height, width) if height and width else None
    if source.size and own_size and source.size != own_size:
        raise InputError(f"{origin.name} takes only images of {height}×{width}. Leave out --size.")
    preprocess = exported or images
    preprocess = replace(
        preprocess,
        size=source.size or own_size or preprocess.size,
        channels=channels if channels in (1, 3) else preprocess.channels,
    )

    module = loaded.module.eval()
    spec = models.ModelSpec(origin.name, channels=preprocess.channels, sha256=origin.sha256)
    spec = spec.with_statistics(models.normalization(source.normalization or "none"))
    if spec.statistics is not None:
        module = models.Normalized(module, *spec.statistics)
    return OpenedModel(
        module=module,
        preprocess=preprocess,
        classes=source.classes or classes,
        origin=origin,
        weights=f"SHA-256 {origin.sha256[:12]}, {loaded.runtime}",
        spec=spec,
    )


def _exported_with(
    origin: Shipped, loaded: Loaded
) -> tuple[Preprocess | None, tuple[str, ...] | None]:
    """The preprocessing and the classes, if `fnrobust.export` wrote the file."""
    text, beside = loaded.description, origin.path.with_name(EXPORT_DESCRIPTION)
    with reading(f"The description of {origin.name}", "one that fnrobust export wrote"):
        if origin.path.name == EXPORT_PROGRAM and beside.is_file():
            text = beside.read_text(encoding="utf-8")
        facts = json.loads(text or "{}")
        if "preprocessing" not in facts:
            return None, None
        classes = tuple(map(str, facts["classes"])) if facts["classes"] else None
        return Preprocess(**facts["preprocessing"]), classes
