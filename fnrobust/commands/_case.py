"""From a caller's choices to a model, its test images, and a report."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import data, evaluation, models
from ..data.formats.corruptions import open_corruptions
from ..data.limit import limited_rows
from ..data.options import Read
from ..data.source import read_lines
from ..data.transforms.preprocess import sample_shapes, usual_size
from ..errors import InputError, check_range
from ..evaluation.inputs.outputs import check_single_output
from ..report.document import CORRUPTED, IN_MEMORY
from ..report.page import as_floats
from ..runs import Run
from ..runs.experiment import is_object
from ._attacks import Tests, Threat, is_clean, threats_of, usual_threat
from ._corruptions import Corruptions, corruptions_for
from ._foreign import foreign
from ._imagenet import imagenet_outputs
from ._images import Split, choose_images, is_pair, open_for_test, options_for
from ._numbering import check_numbering
from ._subject import Choice, Location, Opened, Saved, from_checkpoint, saved_checkpoint
from ._transfer import Source, source_of


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What the model is tested on.

    Attributes:
        x: A tensor, or images that are read on demand.
        classes: The name of each output, if the data has names.
        facts: The report's `data` and `preprocessing`.
        identities: Of the images, as the report has them.
    """

    x: Any
    y: Tensor
    classes: Sequence[str] | None
    facts: dict[str, Any]
    identities: list[int] | None = None
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Case:
    """A model, with the images and the threat models to test it on.

    Attributes:
        threats: There are none if the corruptions are the only images.
        source: The model that is attacked in this one's place.
    """

    model: Opened
    inputs: Inputs
    threats: list[Threat]
    source: Source | None = None
    corruptions: Corruptions | None = None


def case_of(
    choice: Choice,
    source: Any,
    tests: Tests,
    device: torch.device,
    *,
    limit: int | None,
    files: Location | None = None,
    read: Read = None,
    resize: bool = True,
    crop_fraction: float | None = None,
) -> Case:
    """Open the model and the images. A run supplies whatever is None."""
    check_range("--limit", limit, at_least=1)
    if not resize and (choice.size or crop_fraction):
        raise InputError("--no-preprocess cannot be combined with --size or --crop-fraction.")
    saved = saved_checkpoint(choice)
    # With no attack, a run's own threat model is not needed, so its code is not asked for.
    threats = threats_of(tests, saved if tests.attacked else None, choice.trust_code)
    for each in () if isinstance(threats, str) else threats:
        evaluation.check_suite(tests.suite, each.model)
    folder = None if tests.corruptions is None else Path(tests.corruptions).expanduser()
    source = _own_data(choice, saved) if source is None else source
    options = options_for(source, saved, read)
    sets = []
    if folder is not None:
        sets = open_corruptions(folder, options if source is None else options.for_related_data())
    if alone := source is None:
        _refuse_without_data(choice, saved, tests, crop_fraction)
        source, crop_fraction = Split(replace(sets[0].source, split=CORRUPTED), str(folder)), 1.0
    threat = threats if isinstance(threats, str) else threats[0]
    if _is_raw(source, threat):
        if choice.size or crop_fraction or files or read:
            raise InputError(
                "These inputs are not images in [0, 1], so they are taken as they are."
            )
        inputs = _raw_inputs(source[0], source[1], limit)
        images = data.Preprocess()
        model = from_checkpoint(choice, saved) if saved else foreign(choice, images)
        inputs = replace(inputs, classes=model.classes)
    else:
        given = open_for_test(source, limit, options)
        chosen = choose_images(given, saved, limit, files)
        images = _as_they_come(given, choice.size)
        model = (
            from_checkpoint(choice, saved)
            if saved
            else foreign(choice, images, chosen.source.classes, device=device, resize=resize)
        )
        preprocess, warnings = _fitted(
            model.preprocess or images, chosen.source, resize, crop_fraction
        )
        x = data.LazyImages(chosen.source, preprocess)
        outputs = imagenet_outputs(_outputs(model, x, device), chosen.source.classes)
        test = data.match_classes(chosen.source, outputs)
        if given.path is not None:
            check_numbering(model.module, x, chosen.source, test, device)
        facts = {"name": given.path or test.name, "split": test.split}
        if files is not None:
            facts["list"] = hashlib.sha256(repr(read_lines(str(files))).encode()).hexdigest()
        inputs = Inputs(
            x=x,
            y=torch.from_numpy(test.labels).long(),
            classes=test.classes,
            facts={
                "data": facts,
                "preprocessing": {"description": str(preprocess), **asdict(preprocess)},
            },
            identities=(chosen.identities >> 32).tolist(),  # Any reader of JSON keeps 32 bits.
            warnings=[*chosen.warnings, *warnings],
        )
    shape, corruptions, origin = inputs.x.shape, None, None
    if sets:
        chosen_sets: Any = {"limit": limit, "files": files}
        corruptions = corruptions_for(str(folder), sets, shape, inputs.classes, **chosen_sets)
    if alone:
        return Case(model, replace(inputs, identities=None, warnings=()), [], None, corruptions)
    if isinstance(threats, str):
        if len(shape) != 4 and not is_clean(tests.suite):
            raise InputError("These inputs are not images, so they need a radius: give eps.")
        threats = [usual_threat(threats, shape[1], shape[2:] or (1,))]
        evaluation.check_suite(tests.suite, threats[0].model)
    if tests.transfer_from is not None:
        outputs = inputs.classes or _outputs(model, inputs.x, device)
        origin = source_of(
            tests.transfer_from, inputs.x, outputs, device, trust_code=choice.trust_code
        )
    return Case(model, inputs, threats, origin, corruptions)


def _own_data(choice: Choice, saved: Saved | None) -> Any:
    if isinstance(choice.given, Run) and choice.given.data is not None:
        return choice.given.data
    source = saved.recorded("data").get("source") if saved else None
    if isinstance(source, str) and not is_object(source):
        return source
    return None


def _refuse_without_data(
    choice: Choice, saved: Saved | None, tests: Tests, crop_fraction: float | None
) -> None:
    """Corruptions need no clean images, unless an attack is asked for too."""
    options = tests.norm, tests.eps, tests.threats, tests.transfer_from, crop_fraction
    asked = any(each is not None for each in options) or tests.radii or tests.minimum
    if tests.corruptions is not None:
        if asked or tests.budget != 1 or not (tests.suite == "standard" or is_clean(tests.suite)):
            raise InputError("These options need clean images. Name them with --data.")
        return
    if choice.target and not saved:
        raise InputError(
            f"There is no run or checkpoint at {choice.target}. If that is a model's name, "
            "give the images to evaluate it on, with --data."
        )
    raise InputError("Name the images to evaluate on, with --data.")


def _is_raw(source: Any, threat: Threat | str) -> bool:
    """Whether the data is a pair of tensors that are not grey or colour images in [0, 1]."""
    if not (is_pair(source) and (x := source[0]).is_floating_point()):
        return False
    box = (0, 1) if isinstance(threat, str) else threat.model.box
    if any(isinstance(end, Tensor) for end in box) or tuple(box) != (0, 1):
        return True
    return x.ndim != 3 and not (x.ndim == 4 and {x.shape[1], x.shape[3]} & {1, 3})


def _raw_inputs(x: Tensor, y: Tensor, limit: int | None) -> Inputs:
    rows: slice | Tensor = slice(limit)
    if limit is not None and limit < len(x) and y.shape == x.shape[:1]:
        rows = torch.from_numpy(limited_rows(y.double().numpy(force=True), limit))
    return Inputs(
        x=x[rows],
        y=y[rows],
        classes=None,
        facts={
            "data": {"name": IN_MEMORY, "split": "all"},
            "preprocessing": {"description": "none"},
        },
    )


def _as_they_come(given: Split, size: tuple[int, int] | None) -> data.Preprocess:
    """The size for a model that has none. What a user's own pipeline gives is final."""
    usual = data.default_preprocess(given.whole)
    if size is None and given.path is None:
        size = usual_size(sample_shapes(given.whole))
    return usual if size is None else data.Preprocess(size=size, channels=usual.channels)


def _fitted(
    preprocess: data.Preprocess, source: data.Source, resize: bool, crop_fraction: float | None
) -> tuple[data.Preprocess, list[str]]:
    if crop_fraction is not None:
        preprocess = replace(preprocess, crop_fraction=crop_fraction)
    at_size = usual_size(sample_shapes(source)) == preprocess.size
    # Only in an array is every image known to have the size of those in the sample.
    is_ready = at_size and preprocess.crop_fraction == 1 and source.take is not None
    if not resize or is_ready:
        return data.Preprocess(channels=preprocess.channels), []
    if not at_size or preprocess.size is None or preprocess.crop_fraction == 1:
        return preprocess, []
    return preprocess, [
        "The images already have the model's size, and were resized and cropped again. "
        "To take them as they are, use --no-preprocess."
    ]


def _outputs(model: Opened, x: Any, device: torch.device) -> Sequence[str] | int:
    """The names of the model's outputs, or else their number."""
    if isinstance(model.module, nn.Module):
        count = models.count_outputs(model.module, tuple(x.shape[1:]))
    else:
        count = models.admit(model.module, as_floats(x[:2]).to(device)).classes
    if count == 2:  # It may be one number for each image, which is no logit.
        few = as_floats(x[:8]).to(device)
        check_single_output(models.admit(model.module, few), few)
    if model.classes is not None and len(model.classes) != count:
        named = "1 class is" if len(model.classes) == 1 else f"{len(model.classes)} classes are"
        raise InputError(f"{named} named, but the model has {count}.")
    return model.classes or count


def device_for(device: str | torch.device | None, choice: Choice, source: Any) -> str | None:
    """The user's own model stays where it is. A function gets its inputs where they are."""
    if device is not None:
        return str(device)
    if choice.model is None or isinstance(choice.model, str):
        return None
    held = [*choice.model.parameters()] if isinstance(choice.model, nn.Module) else []
    held += source[:1] if is_pair(source) else ()
    return next((str(t.device) for t in held if isinstance(t, Tensor)), "cpu")
