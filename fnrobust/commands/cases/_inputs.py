"""Opening a model together with its test images, since each decides something of the other."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ... import data, models
from ...data.labels import numerals
from ...data.limit import limited_rows
from ...data.options import ReadOptions
from ...data.source import read_lines
from ...data.transforms.preprocess import sample_shapes, usual_size
from ...errors import InputError
from ...opening import ModelSource, OpenedModel, imagenet_outputs, open_model
from ...report import results
from ...report.caveats import Caveat
from ...report.images import float_copy
from ...threats import UNIT
from ._labels import with_labels_read
from ._numbering import check_numbering
from .choices import DataChoice
from .images import Split, choose_images, is_pair, open_for_test


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What the model is tested on.

    Attributes:
        x: A tensor, or images that are read on demand.
        classes: The name of each output, if the data has names.
        identities: A hash of each image, as the report has them.
        targets: The class at which each image is aimed.
        rows: Each image's number before those of the target's class were left out.
        left_out: A few of those, as floats.
    """

    x: Any
    y: Tensor
    classes: Sequence[str] | None
    data: results.Data
    preprocessing: results.Preprocessing
    identities: list[int] | None = None
    targets: list[int] | None = None
    rows: list[int] | None = None
    left_out: Tensor | None = None
    warnings: Sequence[Caveat] = ()


def is_raw(given: Any, box: Sequence[float | Tensor]) -> bool:
    """Whether the data is a pair of tensors that are not grey or colour images in [0, 1]."""
    if not is_pair(given) or not given[0].is_floating_point():
        return False
    if any(isinstance(end, Tensor) for end in box) or tuple(box) != UNIT:
        return True
    x = given[0]
    has_channels = x.ndim == 4 and (x.shape[1] in (1, 3) or x.shape[3] in (1, 3))
    return x.ndim != 3 and not has_channels


def open_with_raw_inputs(source: ModelSource, choice: DataChoice) -> tuple[OpenedModel, Inputs]:
    """For a pair of tensors that reach the model as they are."""
    if source.size or choice.crop_fraction or choice.files or choice.read_entries:
        raise InputError("These inputs are not images in [0, 1], so they are taken as they are.")
    x, y = choice.data
    rows: slice | Tensor = slice(choice.limit)
    if choice.limit is not None and choice.limit < len(x) and y.shape == x.shape[:1]:
        rows = torch.from_numpy(limited_rows(y.double().numpy(force=True), choice.limit))
    model = open_model(source, data.Preprocess())
    return model, Inputs(
        x=x[rows],
        y=y[rows],
        classes=model.classes,
        data=results.Data(name=results.IN_MEMORY, split="all"),
        preprocessing=results.Preprocessing(description="none"),
    )


def open_with_images(
    source: ModelSource, choice: DataChoice, options: ReadOptions, device: torch.device
) -> tuple[OpenedModel, Inputs]:
    """The images are prepared as the model expects, and their classes matched to its outputs."""
    split = open_for_test(choice.data, choice.limit, options)
    chosen = choose_images(split, source, choice.limit, choice.files)
    usual = as_they_come(split, source.size)
    model = open_model(
        source, usual, chosen.source.classes, device=device, resize=choice.preprocess
    )
    preprocess, warnings = preprocess_for(model.preprocess or usual, chosen.source, choice)
    x = data.LazyImages(chosen.source, preprocess)
    model = with_labels_read(model, x, len(chosen.source.classes), device)
    outputs = imagenet_outputs(_outputs_of(model, x, device), chosen.source.classes)
    test = data.match_classes(chosen.source, outputs)
    if split.path is not None:
        check_numbering(model.metered, x, chosen.source, test, device)
    list_hash = None
    if choice.files is not None:
        list_hash = hashlib.sha256(repr(read_lines(str(choice.files))).encode()).hexdigest()
    return model, Inputs(
        x=x,
        y=torch.from_numpy(test.labels).long(),
        classes=test.classes,
        data=results.Data(name=split.path or test.name, split=test.split, list_hash=list_hash),
        preprocessing=results.Preprocessing(description=str(preprocess), **asdict(preprocess)),
        identities=(chosen.identities >> 32).tolist(),  # Any reader of JSON keeps 32 bits.
        warnings=[*chosen.warnings, *warnings],
    )


def as_they_come(split: Split, size: tuple[int, int] | None) -> data.Preprocess:
    """The preprocessing for a model that has none. What a user's own pipeline gives is final."""
    usual = data.default_preprocess(split.whole)
    if size is None and split.path is None:
        size = usual_size(sample_shapes(split.whole))
    return usual if size is None else data.Preprocess(size=size, channels=usual.channels)


def preprocess_for(
    preprocess: data.Preprocess, images: data.Source, choice: DataChoice
) -> tuple[data.Preprocess, list[Caveat]]:
    """What the images need of the model's preprocessing, with any warning."""
    if choice.crop_fraction is not None:
        preprocess = replace(preprocess, crop_fraction=choice.crop_fraction)
    at_size = usual_size(sample_shapes(images)) == preprocess.size
    crops = preprocess.crop_fraction != 1
    # Only in an array is every image known to have the size of those in the sample.
    is_ready = at_size and not crops and images.take is not None
    if is_ready or not choice.preprocess:
        return data.Preprocess(channels=preprocess.channels), []
    if at_size and crops and preprocess.size is not None:
        return preprocess, [
            Caveat(
                "resized_again",
                "The images already have the model's size, and were resized and cropped again. "
                "To take them as they are, use --no-preprocess.",
            )
        ]
    return preprocess, []


def output_names(model: OpenedModel, inputs: Inputs, device: torch.device) -> Sequence[str]:
    """The name of each output, or else its number as text."""
    if inputs.classes is not None:
        return inputs.classes
    return numerals(models.check_model(model.metered, float_copy(inputs.x[:2]).to(device)).classes)


def _outputs_of(model: OpenedModel, x: Any, device: torch.device) -> Sequence[str] | int:
    """The names of the model's outputs, or else their number."""
    if isinstance(model.module, torch.nn.Module):
        count = models.count_outputs(model.metered, tuple(x.shape[1:]))
    else:
        count = models.check_model(model.metered, float_copy(x[:2]).to(device)).classes
    if model.classes is not None and len(model.classes) != count:
        named = "1 class is" if len(model.classes) == 1 else f"{len(model.classes)} classes are"
        raise InputError(f"{named} named, but the model has {count}.")
    return model.classes or count
