"""From a command's choices to a model, its test images and a report."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from fnrobust import InputError, attacks, data, evaluation, models
from fnrobust._files import cache_folder
from fnrobust.config._build import default_radius
from fnrobust.config._load import as_written
from fnrobust.data._layout import find_splits
from fnrobust.data._preprocess import sample_shapes
from fnrobust.data._source import read_lines
from fnrobust.evaluation._report import Report, report_of
from fnrobust.evaluation._subject import weights_hash
from fnrobust.evaluation._suites import stages_of
from fnrobust.parallel import World

from ._console import err
from ._subject import Choice, Subject, foreign, from_checkpoint, saved_checkpoint


@dataclass(frozen=True, kw_only=True)
class Case:
    """A model, with the images and the threat model to test it on.

    Attributes:
        listed: A digest of the list that chose the images, if one did.
    """

    subject: Subject
    source: data.Source
    preprocess: data.Preprocess
    x: Tensor
    y: Tensor
    threat: attacks.ThreatModel
    eps: str
    warnings: list[str]
    listed: str | None


def case_of(
    choice: Choice,
    *,
    source: str | None,
    norm: str | None,
    eps: str | None,
    limit: int | None,
    files: Path | None = None,
    resize: bool = True,
    crop_fraction: float | None = None,
) -> Case:
    """Open the model and read the images. A run supplies whatever is None."""
    if not resize and (choice.size or crop_fraction):
        raise InputError("--no-preprocess cannot be combined with --size or --crop-fraction.")
    saved = saved_checkpoint(choice)
    info = saved[1].info if saved else {}
    trained, threat = info.get("data", {}), info.get("threat", {})
    norm = (norm or threat.get("norm", "linf")).lower()
    if eps is not None:
        attacks.threat_model(norm, eps)
    if (source := source or trained.get("source")) is None:
        if choice.target and not saved:
            raise InputError(
                f"There is no run or checkpoint at {choice.target}. If that is a model's name, "
                "give the images to evaluate it on, with --data."
            )
        raise InputError("Name the images to evaluate on, with --data.")
    test, warnings = _test_images(source, trained, limit, files)
    images = data.default_preprocess(test)
    subject = from_checkpoint(choice, *saved) if saved else foreign(choice, images)
    preprocess = subject.preprocess or images
    if crop_fraction is not None:
        preprocess = replace(preprocess, crop_fraction=crop_fraction)
    shapes = {shape[:2] for shape in sample_shapes(test)}
    if not resize or (shapes == {preprocess.size} and preprocess.crop_fraction == 1):
        preprocess = data.Preprocess(channels=preprocess.channels)
    elif shapes == {preprocess.size}:
        warnings.append(
            "The images already have the model's size, and were enlarged and cropped again. "
            "To take them as they are, use --no-preprocess."
        )
    size = preprocess.size or min(shapes)
    outputs = models.count_outputs(subject.module, (preprocess.channels, *size))
    test = data.match_classes(test, subject.classes or outputs)
    x = torch.empty(len(test), preprocess.channels, *size, dtype=torch.uint8)
    for batch in data.eval_batches(test, preprocess, 64):
        x[batch.index] = batch.x
    if eps is None:
        usual = as_written(default_radius(norm, preprocess.channels, size))
        eps = str(threat["eps"] if threat.get("norm") == norm else usual)
    return Case(
        subject=subject,
        source=replace(test, name=source),
        preprocess=preprocess,
        x=x,
        y=torch.from_numpy(test.labels).long(),
        threat=attacks.threat_model(norm, eps),
        eps=eps,
        warnings=warnings,
        listed=hashlib.sha256(repr(read_lines(files)).encode()).hexdigest() if files else None,
    )


def _test_images(
    source: str, trained: dict[str, Any], limit: int | None, files: Path | None
) -> tuple[data.Source, list[str]]:
    """The images to evaluate on, and a warning if the model has seen them.

    Args:
        trained: What the checkpoint recorded of its data.
    """
    same = trained.get("source") in (source, str(Path(source).resolve()))
    if "fingerprint" in trained and not find_splits(source).keys() & {"test", "val"}:
        same = data.fingerprint(data.open_source(source)) == trained["fingerprint"]
    held_out = same and trained.get("validated_on") == "held-out"
    test = data.open_test(
        source, limit=limit, files=files, held_out=held_out, val_size=trained.get("val_size")
    )
    if same and test.split == trained.get("validated_on") != "all":
        return test, [
            "The data has no test split, so these are the images that chose the best checkpoint. "
            "The figures may be a little optimistic."
        ]
    if same and test.split in ("all", "train"):
        return test, ["The model was trained on these images, so the figures are too high."]
    if test.split == "train":
        return test, ["These are training images. If the model saw them, the figures are too high."]
    return test, []


def suite_of(text: str, **for_attacks: object) -> str | list[str]:
    """A suite's name, or the attacks of a list such as `apgd-ce,square`.

    `for_attacks` are the options that only an attack reads, which the clean suite refuses.
    """
    names = [name.strip().lower() for name in text.split(",") if name.strip()]
    alone = len(names) == 1 and not names[0].startswith(("apgd", "fab", "square"))
    suite = names[0] if alone else names
    stages_of(suite, "linf")
    if suite == "clean" and (idle := [name for name, given in for_attacks.items() if given]):
        raise InputError(f"--{idle[0]} would have no effect, as the clean suite makes no attack.")
    return suite


def automatic_state(case: Case, settings: dict[str, Any]) -> Path:
    """A file that only this very evaluation would choose, so repeating a command resumes it."""
    facts = [
        case.subject.name,
        weights_hash(case.subject.module),
        case.threat.norm,
        case.eps,
        settings,
    ]
    digest = hashlib.sha256(json.dumps(facts, default=str).encode())
    for tensor in (case.x, case.y):
        digest.update(tensor.numpy().data)
    return cache_folder() / "evaluations" / f"{digest.hexdigest()[:24]}.sqlite"


def measure(case: Case, world: World, **settings: Any) -> tuple[evaluation.Result, Report]:
    subject = case.subject
    with _progress(shown=world.rank == 0) as progress:
        result = evaluation.evaluate(
            subject.module, case.x, case.y, case.threat, world=world, progress=progress, **settings
        )
    report = report_of(
        replace(result, warnings=(*case.warnings, *result.warnings)),
        eps=case.eps,
        classes=list(case.source.classes),
        model={
            "name": subject.name,
            "weights": subject.weights,
            "normalization": subject.normalization,
        },
        data={"name": case.source.name, "split": case.source.split}
        | ({"list": case.listed} if case.listed else {}),
        preprocessing={"description": str(case.preprocess), **asdict(case.preprocess)},
    )
    return result, report


@contextmanager
def _progress(*, shown: bool) -> Iterator[Callable[[evaluation.Progress], None]]:
    """A bar for each attack on a terminal, and elsewhere a line as each ends."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=err, transient=True, disable=not (shown and err.is_terminal)
    ) as bar:
        task, previous = bar.add_task("Starting", total=1), 0.0

        def update(now: evaluation.Progress) -> None:
            nonlocal previous
            text = (
                now.stage
                if now.stage == "clean"
                else f"{now.stage}: {now.robust_correct} of {now.n} stand"
            )
            if now.done < previous:
                bar.reset(task, total=1)
            bar.update(task, completed=now.done, description=text)
            if shown and not err.is_terminal and now.done == 1 > previous and now.stage != "clean":
                err.print(text)
            previous = now.done

        yield update
