"""`fnrobust.evaluate`: turn its keywords into typed values, run them, and write the report."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import check_range
from ..evaluation import Options
from ..goals import Goal
from ..opening import Location, Subject, find_model
from ..report.report import Report
from ._gate import check_fail_under
from ._job import Files, Job, run_job
from ._outputs import checked_paths, figure_suffix, is_folder
from .cases.choices import DataChoice, MeasurementChoice, Norm, OwnMeasurements, Radius, Suite
from .cases.progress import silenced


def evaluate(
    subject: Subject | None = None,
    data: Any = None,
    *,
    model: str | Callable[..., Any] | None = None,
    weights: Location | None = None,
    suite: Suite = "standard",
    norm: Norm | None = None,
    eps: Radius | None = None,
    threats: str | Sequence[Any] | None = None,
    goal: str | Goal | None = None,
    target: str | int | None = None,
    bits: int | None = None,
    radii: str | Sequence[str | float] | None = None,
    minimum: bool = False,
    budget: float = 1.0,
    transfer_from: Subject | None = None,
    surrogate: Subject | None = None,
    queries: int | None = None,
    corruptions: Location | None = None,
    measure: OwnMeasurements | None = None,
    checklist: bool = False,
    fail_under: float | None = None,
    split: str | None = None,
    limit: int | None = None,
    files: Location | None = None,
    read: Mapping[str, Any] | Sequence[str] | None = None,
    checkpoint: str | None = None,
    ema: bool | None = None,
    classes: Location | Sequence[str] | None = None,
    normalization: str | None = None,
    option: Mapping[str, Any] | Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    crop_fraction: float | None = None,
    preprocess: bool = True,
    flip: bool = False,
    individual: bool = False,
    precision: str = "float32",
    compile: bool | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    devices: int | None = None,
    state: Location | None = None,
    json: Location | None = None,
    html: Location | None = None,
    figure: Location | None = None,
    adversarial: Location | None = None,
    keep_images: bool = True,
    trust_code: bool = False,
    quiet: bool = False,
) -> Report:
    """Measure clean and robust accuracy, by default with AutoAttack.

    A run brings its own threat model and test data. After an interruption, the same call goes
    on where it stopped. A module of your own is left as it was.

    Args:
        subject: A run, its folder, a checkpoint, a model's name, an ONNX, .pt2 or TorchScript
            file, a module, or a function from images in [0, 1] to logits or to labels.
        data: A name, a folder, a file, a pair of tensors or arrays, a Dataset or a DataLoader.
        model: An architecture, or a module, to take the weights of the subject or of `weights`.
        weights: A file or URL of weights.
        suite: A suite's name, or a list of suites, attacks, FILE.py:FACTORY names, `Stage`s and
            attacks of your own. A factory is called with the threat model.
        norm: A threat model's name, a `ThreatModel`, or a function or FILE.py:FACTORY that makes
            one from a radius.
        eps: The radius: a number, a fraction such as "8/255", or a tensor of radii.
        threats: In place of those two, several threat models, as in "linf:8/255,l2:0.5" or in a
            list of such texts and `ThreatModel`s. An image is robust if it withstands them all.
        goal: What counts as broken: "multi-label", "regression:TOLERANCE", a `goals.Goal`, or a
            FILE.py:FACTORY that returns one. By default any wrong class.
        target: The class to turn images into, by name or number. Its own images are left out.
            "random" draws a wrong class for each image.
        bits: With 8, only adversarial images that a PNG file can hold count.
        radii: More radii, for a curve.
        minimum: Find each image's smallest adversarial radius. With no radius given, that search
            takes the place of the standard suite.
        budget: Scales the work of the strong suite, and of the search for minimum radii.
        transfer_from: Another subject, on which the suite's gradient attacks run instead.
        surrogate: Another subject, which gives the gradients. The model still gives the logits and
            the verdicts.
        queries: Only query the model, at most this often for each image. One that gives labels
            alone is always only queried, by default 5,000 times.
        corruptions: A folder laid out as CIFAR-10-C or ImageNet-C, to measure accuracy on too.
        measure: An `evaluation.Measurement` of your own, a FILE.py:FACTORY that returns one, or a
            list of those. Their figures are the report's `measurements`.
        checklist: Also run the checks for masked gradients that a reviewer asks for.
        fail_under: Raise `GateError`, once the files are written, if the robust accuracy is below
            this fraction or cannot be trusted.
        split: The name of the split to take, in place of the test split.
        limit: Take only so many images: the first, or an even spread if they are sorted by class.
        files: A text file that lists the images to take.
        read: How to read data that could be read in two ways, such as `{"label": "true_label"}`.
            A run remembers its own.
        checkpoint: "best" or "last", within a run.
        ema: Take the averaged weights, or the live ones. By default those that won.
        classes: The names of the model's outputs, or a file with one on each line.
        normalization: What to put in front of foreign weights, by name or as MEAN/STD.
        option: Arguments of the model's constructor.
        size: The side of the images, or their height and width.
        crop_fraction: Resize to size / this, before the centre is cropped.
        preprocess: Resize and crop as the model expects. False takes the images as they are.
        flip: Average the logits over each image and its mirror.
        individual: Run each attack on all the correct examples.
        precision: Of the search, "float32", "bfloat16" or "int8". Verdicts are in float32.
        compile: By default, only if the job is long enough to repay it.
        batch_size: The total over all devices.
        seed: Decides every random draw.
        device: By default where your own model is, and else CUDA if there is one.
        devices: The number of processes to start.
        state: A file for the finished work, in place of the cache.
        json: Write the figures to this file.
        html: Write the page to this file.
        figure: Write the curve of accuracy by radius to this .pdf, .svg or .png file.
        adversarial: Write the attacked images to this .npz file. With `bits`, a folder gets a PNG
            file for each adversarial image.
        keep_images: Keep what `Report.x_adv` needs.
        trust_code: Run the Python code that someone else's run names, or their .pt2 or
            TorchScript file.
        quiet: Print nothing.
    """
    wanted = MeasurementChoice(
        suite=suite,
        norm=norm,
        eps=eps,
        threats=threats,
        goal=goal,
        target=target,
        seed=seed,
        bits=bits,
        radii=radii,
        minimum=minimum,
        budget=budget,
        individual=individual,
        checklist=checklist,
        transfer_from=transfer_from,
        surrogate=surrogate,
        queries=queries,
        corruptions=corruptions,
        measure=measure,
    )
    images = DataChoice(
        data,
        limit=limit,
        files=files,
        read=read,
        split=split,
        preprocess=preprocess,
        crop_fraction=crop_fraction,
    )
    check_range("--batch-size", batch_size, at_least=1)
    options = Options(
        seed=seed, flip=flip, batch_size=batch_size, precision=precision, compile=compile
    )
    check_fail_under(fail_under, wanted)
    figure_suffix(figure)
    pngs = None
    if adversarial is not None and is_folder(adversarial):
        pngs, adversarial = Path(adversarial).expanduser(), None
    json, html, adversarial, figure, state = checked_paths(json, html, adversarial, figure, state)
    with silenced(quiet):
        source = find_model(
            subject,
            model=model,
            weights=weights,
            checkpoint=checkpoint,
            ema=ema,
            classes=classes,
            size=size,
            normalization=normalization,
            option=option,
            trust_code=trust_code,
        )
    inputs = [source.subject, model, weights, classes, files, *wanted.named_inputs]
    paths = Files(json, html, adversarial, pngs, figure, state, inputs)
    wanted.check(_attack_flags(paths, options))
    job = Job(source, images, wanted, options, paths, fail_under, keep_images, quiet)
    return run_job(job, device, devices)


def _attack_flags(files: Files, options: Options) -> list[str]:
    """Those that were given, of the flags outside `MeasurementChoice` that only an attack reads."""
    is_given = {
        "adversarial": files.needs_images,
        "figure": files.figure is not None,
        "precision": options.precision != "float32",
    }
    return [flag for flag in is_given if is_given[flag]]
