"""`fnrobust evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fnrobust import InputError
from fnrobust._files import atomic, check_writable, write_text

from . import _options as option
from ._console import err, out, stopping_quietly, table
from ._launch import Devices, spread

if TYPE_CHECKING:
    from fnrobust.evaluation import Result

    from ._measure import Case

_ADVERSARIAL_FORMAT = 1
_MOST_CLASSES = 20


def evaluate(
    context: typer.Context,
    target: option.Target = None,
    model: option.Model = None,
    weights: option.Weights = None,
    data: option.Data = None,
    suite: option.Suite = "standard",
    norm: option.Norm = None,
    eps: option.Eps = None,
    radii: Annotated[
        str | None, typer.Option(metavar="A,B,…", help="More radii, for a curve.")
    ] = None,
    limit: option.Limit = None,
    files: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A list of the images to take, by line.")
    ] = None,
    checkpoint: option.Which = None,
    ema: option.Ema = None,
    classes: option.Classes = None,
    normalization: option.Normalization = None,
    options: option.ModelOptions = None,
    size: option.Size = None,
    crop_fraction: Annotated[
        float | None, typer.Option(help="Resize to size / this, before the centre is cropped.")
    ] = None,
    preprocess: Annotated[bool, typer.Option(help="Resize and crop as the model expects.")] = True,
    flip: Annotated[bool, typer.Option("--flip", help="Average over mirror images.")] = False,
    individual: Annotated[
        bool, typer.Option("--individual", help="Run each attack on all correct examples.")
    ] = False,
    precision: Annotated[
        str, typer.Option(metavar="float32|bfloat16", help="Of the search. Verdicts are float32.")
    ] = "float32",
    compile: option.Compile = None,
    batch_size: option.BatchSize = None,
    seed: option.Seed = 0,
    device: option.Device = None,
    devices: Devices = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep finished work here, and not in the cache."),
    ] = None,
    json_file: option.Json = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page here.")] = None,
    adversarial: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Write the attacked images here, as float32."),
    ] = None,
) -> None:
    """Measure clean and robust accuracy, by default with AutoAttack.

    A run brings its own threat model and test data. After an interruption, repeat the command
    to go on where it stopped.
    """
    outputs = [path for path in (json_file, html, adversarial, state) if path is not None]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError("Two outputs were given the same file.")
    for path in outputs:
        check_writable(path)
    spread(context, devices, device)

    from fnrobust import attacks, parallel
    from fnrobust._errors import check_range
    from fnrobust.evaluation._page import SHOWN, page

    from ._measure import automatic_state, case_of, measure, suite_of
    from ._subject import Choice

    check_range("--batch-size", batch_size, at_least=1)
    settings: dict[str, Any] = {
        "suite": suite_of(
            suite,
            norm=norm,
            eps=eps,
            radii=radii,
            adversarial=adversarial,
            individual=individual,
            precision=precision.lower() != "float32",
        ),
        "radii": [attacks.parse_number(text) for text in radii.split(",")] if radii else [],
        "flip": flip,
        "individual": individual,
        "seed": seed,
        "precision": precision.lower(),
        "keep_images": None if adversarial or state else SHOWN,
    }
    choice = Choice(
        target=target,
        model=model,
        weights=weights,
        checkpoint=checkpoint,
        ema=ema,
        classes=classes,
        size=size,
        normalization=normalization,
        options=option.model_options(options),
    )
    with stopping_quietly("Repeat the command to go on."), parallel.join(device) as world:
        with world.together():
            reading = {"files": files, "resize": preprocess, "crop_fraction": crop_fraction}
            case = case_of(choice, source=data, norm=norm, eps=eps, limit=limit, **reading)  # type: ignore[arg-type]
            code = (model or target or "").rpartition(":")[0]
            option.spare_inputs(outputs, [target, code, weights, files, classes, case.source.name])
        journal = state or automatic_state(case, settings)
        if world.rank == 0 and journal.exists():
            err.print(f"Resuming from {journal}.")
        share = batch_size and max(batch_size // world.size, 1)
        result, report = measure(
            case, world, batch_size=share, compile=compile, state=journal, **settings
        )
    if world.rank > 0:
        return
    _print(report)
    if json_file is not None:
        write_text(json_file, json.dumps(report, ensure_ascii=False) + "\n")
    if html is not None:
        history = case.subject.history
        write_text(html, page(report, case.source.classes, case.x, result.adversarial, history))
    if adversarial is not None:
        _write_images(adversarial, case, result)
    if state is None:
        journal.unlink(missing_ok=True)


def _print(report: dict[str, Any]) -> None:
    from fnrobust.evaluation._report import describe, with_interval

    attacked, n = report["suite"] != "clean", report["n"]
    table([], describe(report).items())
    classes = sorted(report["per_class"], key=lambda c: c["robust_correct"] / c["n"])
    kinds = ["clean", "robust"][: 1 + attacked]
    table(
        [
            "Weakest classes" if len(classes) > _MOST_CLASSES else "Class",
            "Images",
            *map(str.title, kinds),
        ],
        [
            [c["name"], c["n"], *[f"{c[f'{kind}_correct'] / c['n']:.1%}" for kind in kinds]]
            for c in classes[:_MOST_CLASSES]
        ],
    )
    table(
        ["Attack, alone" if report["individual"] else "After", "Budget", "Accuracy", "Seconds"],
        [
            [s["name"], s["budget"], f"{s['robust_accuracy']:.2%}", f"{s['seconds']:.1f}"]
            for s in report["stages"]
        ],
    )
    curve = [[f"{point['eps']:.6g}", with_interval(point, "robust")] for point in report["curve"]]
    table(["Radius", "Robust accuracy"], curve)
    out.print(
        f"Clean accuracy: {with_interval(report, 'clean')}, {report['clean_correct']} of {n}; "
        f"top-5 {report['top5_accuracy']:.2%}"
    )
    if attacked:
        threat = report["threat"]
        out.print(
            f"Robust accuracy: {with_interval(report, 'robust')}, "
            f"{report['robust_correct']} of {n}; "
            f"{report['title']}, {threat['norm']} {threat['eps_as_given']}",
            style="bold",
        )
    for warning in report["warnings"]:
        out.print(f"Warning: {warning}", style="yellow")


def _write_images(path: Path, case: "Case", result: "Result") -> None:
    import numpy as np

    images = case.x / 255
    for i, image in result.adversarial.items():
        images[i] = image
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(
            file,
            format_version=_ADVERSARIAL_FORMAT,
            images=images.numpy(),
            labels=result.labels.numpy(),
            predictions=result.predictions.numpy(),
        )
