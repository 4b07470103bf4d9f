"""The sections [data] and [augment]."""

from dataclasses import field
from typing import Literal

from ... import data
from ...data.splits import SAMPLE
from .base import Section, section
from .conditions import is_not_set, is_set, one_of, where
from .objective import LABELLED
from .values import Auto, Table

_MIXING = is_set("augment.mixup", "augment.cutmix", "augment.cutmix_sides")


@section
class Data(Section):
    """Where the images come from, and how they are brought to the model's size."""

    source: str = SAMPLE
    """A name, a folder or a file."""
    read: Table = field(default_factory=dict)
    """How to read data that could be read in two ways. The keys are image, label, first_label,
    label_names, pixel_max and shape. train_split, val_split and test_split choose a split by its
    name."""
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
    size: int | tuple[int, int] | Auto = "auto"
    """The side, or the height and width. Small images that mostly share a size keep it; others get
    the model's own size, or 224."""
    crop_fraction: float | Auto = "auto"
    """Validation resizes the shorter side to size / crop_fraction, and crops the centre."""
    interpolation: str = "auto"
    """Of that resizing: bicubic, bilinear, nearest, lanczos, box or hamming."""
    crop_mode: Literal["auto", "center", "center-floor", "squash", "border"] = "auto"
    """center resizes the shorter side, squash both, and border the longer side, and pads with the
    model's mean colour. center-floor rounds the crop's corner down, as transformers does. By
    default that of the named model, where images are resized."""
    channels: int | Auto = "auto"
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

    acts_when = {
        "val": [LABELLED],
        "val_size": [LABELLED],
        "hold_out": [LABELLED, is_not_set("data.val")],
        "stratified": [LABELLED, is_not_set("data.val")],
        "second": [LABELLED],
        "ratio": [is_set("data.second")],
        "label_noise": [LABELLED],
        "noise_kind": [is_set("data.label_noise")],
    }

    def stackable(self) -> tuple[str, ...]:
        return ("label_noise",)


@section
class Augment(data.Augment, Section):
    """Augmentation of training images, in the order of the options. By default there is none."""

    acts_when = {
        "crop_area": [is_set("augment.resized_crop")],
        "crop_aspect": [is_set("augment.resized_crop")],
        "interpolation": [is_set("augment.resized_crop", "augment.policy")],
        "operations": [
            where("augment.policy", lambda name: name.startswith("rand"), "is a RandAugment")
        ],
        "magnitude": [
            where(
                "augment.policy",
                lambda name: name.startswith(("rand", "augmix")),
                "is a RandAugment or augmix",
            )
        ],
        "magnitude_std": [one_of("augment.policy", "randaugment", "randaugment-original")],
        "fill": [is_set("augment.policy", "augment.cutout")],
        "cutout_size": [is_set("augment.cutout")],
        "erase_count": [is_set("augment.erase")],
        "erase_fill": [is_set("augment.erase")],
        "erase_clean_split": [
            is_set("augment.erase"),
            where("augment.splits", lambda splits: splits > 1, "is 2 or more"),
        ],
        "cutmix_share": [is_set("augment.mixup"), is_set("augment.cutmix", "augment.cutmix_sides")],
        "mix_probability": [_MIXING],
        "mix_mode": [_MIXING],
        "mix_off_epoch": [_MIXING],
    }
