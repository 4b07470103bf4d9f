"""The options of [data], and the images that they describe."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from .. import data, models
from ..data._layout import SAMPLE
from ..data._preprocess import crop_options
from ..data._unlabelled import open_unlabelled


@dataclass(frozen=True, kw_only=True)
class Data:
    """Where the images come from, and how they are brought to the model's size."""

    source: str = SAMPLE
    """A name, a folder or a file."""
    val: str | None = None
    """Another source to validate on."""
    val_size: int | None = None
    """Validation examples. With no validation split, a tenth is held out, up to 1,000 or 5 for
    each class."""
    hold_out: bool = False
    """Hold validation images out of the training split even if the data has a validation split,
    which is then kept for testing."""
    stratified: bool = True
    """Hold out the same share of each class, and not a plain random sample."""
    limit: int | None = None
    """Train on only this many examples."""
    size: int | tuple[int, int] | Literal["auto"] = "auto"
    """The side, or the height and width. Small images of one size keep it; others get the
    model's own size, or 224."""
    crop_fraction: float | Literal["auto"] = "auto"
    """Validation resizes the shorter side to size / crop_fraction, and crops the centre."""
    interpolation: str = "auto"
    """Of that resizing: bicubic, bilinear, nearest, lanczos, box or hamming."""
    squash: bool = False
    """Resize both sides, whatever that does to the aspect."""
    crop_mode: Literal["auto", "center", "center-floor", "squash", "border"] = "auto"
    """center resizes the shorter side, squash both, and border the longer side, and pads with the
    model's mean colour. center-floor rounds the crop's corner down, as transformers does. By
    default that of the named model, where images are resized."""
    channels: int | Literal["auto"] = "auto"
    """1 for grey or 3 for RGB."""
    second: str | None = None
    """A second source to mix in, such as generated images."""
    ratio: float = 0.5
    """The second source's share of each batch."""
    repeats: int = 1
    """Passes over the data in an epoch."""
    epoch_size: int | None = None
    """Examples in an epoch, in place of `repeats`."""
    label_noise: float = 0.0
    """The share of training labels that are drawn anew."""
    noise_kind: Literal["symmetric", "asymmetric"] = "symmetric"
    """Any class, or CIFAR-10's usual confusions."""
    skip_unreadable: bool = False
    """Replace a damaged training image by another, and count it."""
    workers: int | None = None
    """Processes that read and augment images. By default one for each core, up to 16. With 0 the
    training process reads them."""


def opening_options(section: Data) -> dict[str, Any]:
    """The keywords of `data.open_data`. Runs that agree in these share their open data."""
    names = ("val", "val_size", "limit", "stratified", "hold_out")
    return {name: getattr(section, name) for name in names}


def open_splits(source: Any, section: Data, *, labelled: bool) -> data.Splits:
    """Open `source`, which is `section.source` or the Python object that it describes."""
    if not labelled:
        return open_unlabelled(source, section.limit)
    return data.open_data(source, **opening_options(section))


def open_second(section: Data) -> data.Source:
    return data.open_source(section.second)


def preprocess_of(
    section: Data, source: data.Source, own: models.ModelDefaults | None
) -> data.Preprocess:
    base = data.default_preprocess(source)
    resized = base.crop_fraction < 1
    if own is not None and resized:
        ratio = min(own.crop_ratio, 1.0)
        base = replace(base, size=own.size, crop_fraction=ratio, interpolation=own.interpolation)
    names = ("size", "crop_fraction", "interpolation", "channels")
    given = {name: value for name in names if (value := getattr(section, name)) != "auto"}
    mode: str = "squash" if section.squash else section.crop_mode
    if mode == "auto":
        mode = own.crop_mode if own is not None and resized else "center"
    return replace(base, **crop_options(mode, own.mean if own else None), **given)


def recorded_data(section: Data, splits: data.Splits, fingerprint: str | None) -> dict[str, Any]:
    """What a checkpoint says of its data, from which `evaluate` finds the test images."""
    return {
        "source": section.source,
        "val_size": section.val_size,
        "stratified": section.stratified and section.val is None,
        "hold_out": section.hold_out,
        "validated_on": splits.val.split,
        "fingerprint": fingerprint,
    }
