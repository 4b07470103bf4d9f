"""The options of [data], and the images that they describe."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .. import data, models
from ..data.layout import SAMPLE
from ..data.options import ReadOptions, checked_read
from ..data.transforms.preprocess import crop_options
from ..data.unlabelled import open_unlabelled

_SMALL_SIDE = 64
"""Images that are brought to this size or less are never zoomed before they are cropped."""


@dataclass(frozen=True, kw_only=True)
class Data:
    """Where the images come from, and how they are brought to the model's size."""

    source: str = SAMPLE
    """A name, a folder or a file."""
    read: dict[str, Any] = field(default_factory=dict)
    """How to read data that could be read in two ways. The keys are image, label, first_label,
    label_names, pixel_max and shape."""
    guess: bool = False
    """Read the data as runs did before `read` existed, so that those resume. It takes one of two
    readings without asking, counts labels from 0, and limits arrays to their first examples."""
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
    """The side, or the height and width. Small images that mostly share a size keep it; others get
    the model's own size, or 224."""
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
    """Runs that agree in these share their open data."""
    names = ("val", "val_size", "limit", "stratified", "hold_out", "read", "guess")
    return {name: getattr(section, name) for name in names}


def open_splits(source: Any, section: Data, *, labelled: bool) -> data.Splits:
    """Open `source`, which is `section.source` or the Python object that it describes."""
    options = _read_options(section)
    if not labelled:
        return open_unlabelled(source, section.limit, options)
    return data.open_data(
        source,
        val=section.val,
        val_size=section.val_size,
        limit=section.limit,
        stratified=section.stratified,
        hold_out=section.hold_out,
        read=options,
    )


def open_second(section: Data) -> data.Source:
    return data.open_source(section.second, read=_read_options(section).for_related_data())


def _read_options(section: Data) -> ReadOptions:
    return ReadOptions(checked_read(section.read), guess=section.guess)


def preprocess_of(
    section: Data, source: data.Source, own: models.ModelDefaults | None
) -> data.Preprocess:
    """The named model's own geometry where photos must be resized, and else the plainest."""
    base, mode = data.default_preprocess(source), "center"
    size = None if section.size == "auto" else data.Preprocess(size=section.size).size  # type: ignore[arg-type]
    if size is not None and (own is None or max(size) <= _SMALL_SIDE):
        base = replace(base, crop_fraction=1.0)
    elif own is not None and base.crop_fraction < 1:
        if size is None:
            own.check_resizing()
        geometry: Any = {"crop_fraction": own.crop_ratio, "interpolation": own.interpolation}
        base, mode = replace(base, size=own.size, **geometry), own.crop_mode
    if section.squash or section.crop_mode != "auto":
        mode = "squash" if section.squash else section.crop_mode
    names = ("size", "crop_fraction", "interpolation", "channels")
    given = {name: value for name in names if (value := getattr(section, name)) != "auto"}
    return replace(base, **crop_options(mode, own.mean if own else None), **given)


def recorded_data(section: Data, splits: data.Splits, fingerprint: str | None) -> dict[str, Any]:
    """What a checkpoint says of its data, from which `evaluate` finds the test images."""
    recorded: dict[str, Any] = {
        "source": section.source,
        "val_size": section.val_size,
        "stratified": section.stratified and section.val is None,
        "hold_out": section.hold_out,
        "validated_on": splits.val.split,
        "fingerprint": fingerprint,
    }
    if section.read or not section.guess:  # A checkpoint without it is of a run that guessed.
        recorded["read"] = checked_read(section.read)
    return recorded
