"""`fnrobust.evaluate`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import parallel
from ..errors import InputError, check_range
from ..report.report import WRITERS, Report
from ..runs.launch import must_spread, spread
from ._attacks import Norm, Radius, Suite, tests_of
from ._case import case_of, device_for
from ._measure import measure
from ._outputs import checked, figure_kind, saving, spare_inputs
from ._progress import silenced
from ._subject import Location, Subject, choice_of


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
    radii: str | Sequence[str | float] | None = None,
    minimum: bool = False,
    budget: float = 1.0,
    transfer_from: Subject | None = None,
    corruptions: Location | None = None,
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
        subject: A run, its folder, a checkpoint, a model's name, a module, or a function from
            images in [0, 1] to logits.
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
        radii: More radii, for a curve.
        minimum: Find each image's smallest adversarial radius. With no radius given, that search
            takes the place of the standard suite.
        budget: Scales the work of the strong suite, and of the search for minimum radii.
        transfer_from: Another subject, on which the suite's gradient attacks run instead.
        corruptions: A folder laid out as CIFAR-10-C or ImageNet-C, to measure accuracy on too.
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
        precision: Of the search, "float32" or "bfloat16". Verdicts are in float32.
        compile: By default, only if the job is long enough to repay it.
        batch_size: The total over all devices.
        seed: Decides every random draw.
        device: By default where your own model is, and else CUDA if there is one.
        devices: The number of processes to start.
        state: A file for the finished work, in place of the cache.
        json: Write the figures to this file.
        html: Write the page to this file.
        figure: Write the curve of accuracy by radius to this .pdf or .svg file.
        adversarial: Write the attacked images to this .npz file.
        keep_images: Keep what `Report.x_adv` needs.
        trust_code: Run the Python code that someone else's run names.
        quiet: Print nothing.
    """
    arguments = dict(locals())
    kinds = [".json", ".html", ".npz", figure_kind(figure)]
    outputs = checked(json, html, adversarial, figure, state)
    tests = tests_of(
        arguments,
        adversarial=adversarial is not None,
        figure=figure is not None,
        individual=individual,
        precision=precision.lower() != "float32",
    )
    check_range("--batch-size", batch_size, at_least=1)
    choice = choice_of(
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
    place = device_for(device, choice, data)
    if device is None and place and (must_spread(devices) or "LOCAL_RANK" in os.environ):
        place = place.partition(":")[0]  # Each process adds its rank to the device's number.
    if must_spread(devices):
        return spread(evaluate, arguments, devices, place)
    with silenced(quiet), parallel.join(place) as world:
        with world.together():
            case = case_of(
                choice,
                data,
                tests,
                world.device,
                limit=limit,
                files=files,
                read=read,
                resize=preprocess,
                crop_fraction=crop_fraction,
            )
            if not case.threats and (adversarial or figure):
                raise InputError("--adversarial and --figure need an attack, and so need --data.")
            if figure and all(torch.as_tensor(t.model.eps).numel() > 1 for t in case.threats):
                raise InputError("--figure needs a radius that is one number.")
            norms = [threat.factory for threat in case.threats]
            code = [
                model,
                norm,
                *norms,
                transfer_from,
                corruptions,
                *(suite.split(",") if isinstance(suite, str) else ()),
            ]
            inputs = [choice.target, weights, files, classes, case.inputs.facts["data"]["name"]]
            spare_inputs(outputs, [*code, *inputs])
        report = measure(
            case,
            tests,
            world,
            whole=keep_images or adversarial is not None,
            quiet=quiet,
            state=outputs[-1],
            flip=flip,
            individual=individual,
            seed=seed,
            precision=precision.lower(),
            compile=compile,
            batch_size=batch_size and max(batch_size // world.size, 1),
        )
    for path, kind in zip(outputs, kinds, strict=False):
        if path is not None and world.rank == 0:
            with saving(path, report):
                WRITERS[kind](report, path)
    if not keep_images:
        report._images = None
    return report
