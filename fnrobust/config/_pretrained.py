"""What a trained model brings to a configuration: its revision, architecture, labels and size."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .. import data, models
from ..data.labels import numerals, spelt_as
from ..errors import InputError
from ..files import scratch_folder, write_text
from ..models.create import full_name
from ..models.published.hub import CONFIG, HUB, file_of, first_of, is_hub, pinned
from ..models.published.libraries import TORCHVISION, timm_repository
from ..models.published.transformers import PROCESSOR, RESIZE, labels_of
from ..models.spec import SMALL_CNN
from ..models.weights.loading import statistics_in
from ..models.weights.recognize import recognize
from ..plugins import is_factory
from ..runs import Checkpoint, load_checkpoint
from ..runs.storage.checkpoint import is_whole, read_checkpoint
from ..runs.storage.folder import LAST
from ..runs.storage.remote import is_remote, joined, local_copy, local_path
from ..training.objectives.table import is_unlabelled
from ._schema import Config, Model
from .layers import Values, updated

_PROCESSORS = (PROCESSOR, "processor_config.json")


class Start(NamedTuple):
    """What a run takes its model from. A checkpoint needs nothing that its own run began with.

    Attributes:
        name: Where the model's description is read: its name, or the checkpoint's copy of that.
        checkpoint: The last one of the run that resumes, or else that in `model.weights`.
        resumes: Whether it is the first of these.
        spec: The checkpoint's, if that is of the same model.
    """

    name: str
    checkpoint: Checkpoint | None
    resumes: bool
    spec: models.ModelSpec | None


def identified(
    config: Config, notes: list[str], resumed: str | None, *, infer: bool
) -> tuple[Config, Start]:
    """The configuration with its model's name as it is stored, or as `model.weights` implies it.

    Args:
        resumed: The folder or URL of the run that is to be continued.
    """
    section = config.model
    last = _last_of(resumed) if resumed else None
    checkpoint = last or _in_weights(section)
    if last and section.weights and not is_remote(section.weights):  # The file may be gone.
        config = updated(config, {"model.weights": str(local_path(section.weights).resolve())})
    if infer and section.name == SMALL_CNN and section.weights is not None:
        config = updated(config, _implied(section, checkpoint, notes))
    name, spec = config.model.name, checkpoint.spec if checkpoint else None
    if spec is not None and is_hub(spec.name) and _means(name, spec.name):
        name = spec.name
    elif not is_factory(name) and is_hub(full_name(name)):
        name = pinned(full_name(name))
    spec = spec if spec and spec.name == name else None
    described = _unpacked(spec.files) if spec and spec.files and is_hub(name) else name
    return updated(config, {"model.name": name}), Start(described, checkpoint, bool(last), spec)


def _last_of(run: str) -> Checkpoint | None:
    try:
        return load_checkpoint(joined(run, LAST))
    except InputError:  # A crash may have left none. The state mends that.
        return None


def _in_weights(section: Model) -> Checkpoint | None:
    if section.weights is None:
        return None
    source = section.name if is_hub(section.name) else None
    with local_copy(section.weights) as path:
        return read_checkpoint(path, section.weights, source) if is_whole(path) else None


def _means(name: str, stored: str) -> bool:
    """Whether a name is that of a stored `hf:` model, even if its folder is gone."""
    text = name[len(HUB) :] if is_hub(name) else name
    return stored in (name, f"{HUB}{Path(text).expanduser().resolve()}")


def _implied(section: Model, checkpoint: Checkpoint | None, notes: list[str]) -> Values:
    if checkpoint is not None:
        spec = checkpoint.spec
        if spec is None or spec.name == SMALL_CNN or is_factory(spec.name):
            return {}  # A stored name never makes code run.
        return {"model.name": spec.name, "model.options": {**spec.options, **section.options}}
    with local_copy(str(section.weights)) as path:
        weights = models.read_weights(path)
    if (found := recognize(weights)) is None:
        return {}
    is_open = section.normalization.lower() == "auto" and statistics_in(weights) is None
    given = {**section.options, "size": True, "normalization": None if is_open else True}
    notes.append(f"The weights were {found.assumptions(given)}.")
    return {
        "model.name": found.name,
        "model.options": {**found.options, **section.options},
        "model.normalization": found.normalization if is_open else section.normalization,
    }


def files_of(name: str) -> dict[str, str]:
    """The text of the files that describe an `hf:` model and its image processor."""
    paths = [file_of(name, CONFIG)]
    with suppress(InputError):
        paths.append(first_of(name, *_PROCESSORS))
    return {path.name: path.read_text("utf-8-sig") for path in paths}


def _unpacked(files: dict[str, str]) -> str:
    """The name of a folder in the cache that holds these files."""
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]
    folder = scratch_folder("models") / digest
    folder.mkdir(exist_ok=True)
    for name in files.keys() & {CONFIG, *_PROCESSORS}:  # A checkpoint may hold any name.
        write_text(folder / name, files[name])
    return f"{HUB}{folder}"


def with_own_labels(
    config: Config, start: Start, splits: data.Splits, own: models.ModelDefaults | None
) -> data.Splits:
    """The data, with its classes in the order of the model's classifier if that knows them all.

    With no labels to learn from, the classes are those of the classifier as it is.
    """
    labels = spelt_as(labels_of(start.name), splits.classes) if is_hub(start.name) else ()
    if is_unlabelled(config.objective.name):
        saved = start.checkpoint
        count = max(own.classes, 2) if own else 2
        names = tuple(saved.classes) if saved else labels if labels[1:] else numerals(count)
        train = replace(splits.train, classes=names, named=names != numerals(len(names)))
        return splits._replace(train=train, classes=names)
    if config.model.weights is not None or sorted(labels) != sorted(splits.classes):
        return splits
    train, val = (data.match_classes(each, labels) for each in (splits.train, splits.val))
    return splits._replace(train=train, val=val, classes=labels)


def options_for(
    config: Config, preprocess: data.Preprocess, own: models.ModelDefaults | None, notes: list[str]
) -> dict[str, Any]:
    """The model's options. One from the Hub resizes images that were left at their own size."""
    options = config.model.options
    if own is None or not is_hub(config.model.name):
        return options
    if config.data.size == "auto" and preprocess.size != own.size and own.crop_mode != "none":
        options = {RESIZE: own.size[0], **options}
    if options.get(RESIZE):
        notes.append(
            f"The model resizes its input to {options[RESIZE]} pixels (model.options.{RESIZE}). "
            "The attack changes the images before that."
        )
    return options


def source_of(section: Model) -> str | None:
    """The published model that a run's frozen tensors come from."""
    if is_hub(section.name):
        return section.name
    wanted = section.pretrained and (section.lora or section.freeze)
    if wanted and not (is_factory(section.name) or section.name.lower().startswith(TORCHVISION)):
        with suppress(InputError):  # Each of the run's files then holds the tensors itself.
            repository = timm_repository(section.name)
            return repository and pinned(HUB + repository, "model.safetensors")
    return None
