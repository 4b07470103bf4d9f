"""From a folder of corrupted images to the measurement of the accuracy on them."""

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from ... import data
from ...data.formats.corruptions import EXTRA, SEVERITIES, USUAL, Corrupted
from ...data.transforms.preprocess import sample_shapes
from ...errors import InputError
from ...evaluation.inputs.examples import as_float32
from ...evaluation.measurements.corruptions import CorruptedSet, Corruptions
from ...parallel import World
from ...report.caveats import Caveat
from ...words import some_of
from ._inputs import Inputs
from .choices import DataChoice
from .images import warnings_of_reading


class _StreamedImages:
    """A source as the engine's `LabelledImages`. It reads ahead, and keeps nothing."""

    def __init__(self, source: data.Source, preprocess: data.Preprocess) -> None:
        self._source = source
        self._preprocess = preprocess
        self.y = torch.from_numpy(source.labels).long()

    def batches(
        self, rows: Tensor, size: int, device: torch.device
    ) -> Generator[Tensor, None, None]:
        source = self._source.select(rows.numpy())
        batches = data.eval_batches(source, self._preprocess, size, World(device=device))
        with closing(batches):
            for batch in batches:
                yield as_float32(batch.x)


def corruptions_measurement(
    folder: str, sets: Sequence[Corrupted], inputs: Inputs, choice: DataChoice
) -> Corruptions:
    """The measurement, for a model that takes `inputs`.

    The images were cropped before they were corrupted, so they are only resized, if need be.
    """
    if len(inputs.x.shape) != 4 or inputs.classes is None:
        raise InputError("Corruptions are images in [0, 1], and this model takes other inputs.")
    _, channels, height, width = inputs.x.shape
    at_size = all(sample_shapes(each.source, 1)[0][:2] == (height, width) for each in sets)
    preprocess = data.Preprocess(size=None if at_size else (height, width), channels=channels)
    in_mean = _names_in_mean(sets)
    chosen = []
    for name, severity, source in sets:
        if choice.files is not None:
            source = data.open_test(source, files=Path(choice.files))
        source = data.match_classes(source.limit(choice.limit), inputs.classes)
        images = _StreamedImages(source, preprocess)
        fingerprint = data.fingerprint(source, images=8)
        chosen.append(CorruptedSet(name, severity, name not in in_mean, images, fingerprint))
    return Corruptions(chosen, folder, str(preprocess))


def corruptions_warnings(folder: str, sets: Sequence[Corrupted]) -> list[Caveat]:
    """Those of the first set, and one if the sets are not those of the published mean."""
    present = {(each.name, each.severity) for each in sets}
    lacking = [name for name in USUAL if any((name, at) not in present for at in SEVERITIES)]
    added = sorted(_names_in_mean(sets) - set(USUAL))
    reasons = []
    if lacking:
        reasons.append(f"lacks all or part of {', '.join(lacking)}")
    if added:
        reasons.append(f"also has {some_of(added)}")
    warnings = warnings_of_reading(sets[0].source)
    if reasons:
        text = f"The mean over corruptions is not the published one: {folder} "
        text += ", and ".join(reasons)
        warnings.insert(0, Caveat("nonstandard_corruptions", f"{text}."))
    return warnings


def _names_in_mean(sets: Sequence[Corrupted]) -> set[str]:
    """All but the extra corruptions, unless there are no others."""
    names = {each.name for each in sets}
    return (names - set(EXTRA)) or names
