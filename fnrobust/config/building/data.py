"""The images that the section [data] describes, their preprocessing, and the loader of a run."""

from dataclasses import asdict, replace
from typing import Any

from ... import data, models
from ...data.options import ReadOptions, checked_read
from ...data.transforms.preprocess import crop_options
from ...data.unlabelled import open_unlabelled
from ..sections.data import Data
from ..sections.schema import Config

SMALL_SIDE = 64
"""Images that are brought to this size or less are never zoomed before they are cropped."""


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
    section: Data, source: data.Source, defaults: models.ModelDefaults | None
) -> data.Preprocess:
    """The named model's own geometry where photos must be resized, and else the plainest.

    Args:
        defaults: What the model expects of its images, if it says.
    """
    usual = data.default_preprocess(source)
    crop_mode: str = "center"
    size = None if section.size == "auto" else data.Preprocess(size=section.size).size  # type: ignore[arg-type]
    are_photos = usual.crop_fraction < 1
    if size is not None and (defaults is None or max(size) <= SMALL_SIDE):
        usual = replace(usual, crop_fraction=1.0)
    elif defaults is not None and are_photos:
        if size is None:
            defaults.check_resizing()
        usual = replace(
            usual,
            size=defaults.size,
            crop_fraction=defaults.crop_ratio,
            interpolation=defaults.interpolation,
        )
        crop_mode = defaults.crop_mode
    if section.crop_mode != "auto":
        crop_mode = section.crop_mode
    given = crop_options(crop_mode, defaults.mean if defaults else None)
    for name in ("size", "crop_fraction", "interpolation", "channels"):
        if getattr(section, name) != "auto":
            given[name] = getattr(section, name)
    return replace(usual, **given)


def training_source(config: Config, splits: data.Splits, outputs: int) -> data.Source:
    """The training split, labelled for a model with so many outputs, with any label noise."""
    section, source = config.data, splits.train
    if outputs != len(splits.classes):
        source = data.match_classes(source, outputs)
    if section.label_noise:
        source = data.with_label_noise(
            source, section.label_noise, kind=section.noise_kind, seed=config.train.seed
        )
    return source


def loader_of(
    config: Config,
    source: data.Source,
    second: data.Source | None,
    preprocess: data.Preprocess,
    mean: tuple[float, ...] | None,
) -> data.Loader:
    """`mean` is the model's mean colour, with which augmentation fills what it leaves empty."""
    section = config.data
    # The loader counts passes over the data, where the configuration counts epochs.
    passes = config.perturbation.batches_per_step
    first, last = config.augment.ramp_epochs
    augment = data.Augment(**asdict(config.augment))
    return data.Loader(
        source,
        config.train.batch_size,
        preprocess,
        replace(augment, ramp_epochs=(passes * first, passes * last)),
        seed=config.train.seed,
        workers=section.workers,
        second=second,
        ratio=section.ratio,
        repeats=section.repeats,
        epoch_size=section.epoch_size,
        skip_unreadable=section.skip_unreadable,
        mean=mean,
    )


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
