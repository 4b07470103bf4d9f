"""`fnrobust.certify`: the job of `evaluate`, with a proof in the place of its attacks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..errors import check_range
from ..evaluation import Options
from ..opening import Location, Subject, find_model
from ..report.report import Report
from ._gate import check_fail_under
from ._job import Files, Job, run_job
from ._outputs import checked_paths
from .cases.choices import DataChoice, MeasurementChoice, Norm, ProofChoice, Radius, Suite
from .cases.progress import silenced
from .cases.proofs import settled


def certify(
    subject: Subject | None = None,
    data: Any = None,
    *,
    model: str | Callable[..., Any] | None = None,
    weights: Location | None = None,
    norm: Norm | None = None,
    eps: Radius | None = None,
    method: str | None = None,
    timeout: float | None = None,
    suite: Suite | None = None,
    sigma: float | None = None,
    votes: int | None = None,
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
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    devices: int | None = None,
    state: Location | None = None,
    json: Location | None = None,
    html: Location | None = None,
    adversarial: Location | None = None,
    keep_images: bool = True,
    trust_code: bool = False,
    quiet: bool = False,
) -> Report:
    """Prove robustness: each correct image ends as proved, broken or undecided.

    A run brings its own threat model and test data. After an interruption, the same call goes
    on where it stopped. The keywords that are not described here are those of `evaluate`.

    Args:
        norm: "linf" or "l2". Smoothing takes l2 by default, whatever the run had.
        eps: The radius, by default the run's. Smoothing takes `sigma` if the run has none in l2.
        method: "auto" bounds, attacks and branches. "ibp" and "crown" give that bound alone.
            "smoothing" works on any model, and proves its majority vote under noise. That is the
            default with `sigma`, and for a run that was trained with noise. Otherwise "auto" is.
        timeout: The most seconds for an image. By default 5 in "auto", and 60 in "crown".
        suite: The attacks of "auto", by default "fast".
        sigma: The deviation of the noise of smoothing. By default the run's, or else 0.25.
        votes: The most that smoothing casts on an image, by default 100,000.
        fail_under: Raise `GateError`, once the files are written, if a smaller fraction of the
            images is proved.
        adversarial: Write the attacked images to this .npz file.
    """
    proof = ProofChoice(method=method, timeout=timeout, suite=suite, sigma=sigma, votes=votes)
    wanted = MeasurementChoice(suite=suite or "fast", norm=norm, eps=eps, proof=proof)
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
    options = Options(seed=seed, batch_size=batch_size)
    check_fail_under(fail_under, wanted)
    json, html, adversarial, state = checked_paths(json, html, adversarial, state)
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
    wanted = settled(wanted, source, adversarial=adversarial is not None)
    inputs = [source.subject, model, weights, classes, files, *wanted.named_inputs]
    paths = Files(json, html, adversarial, pngs=None, figure=None, state=state, inputs=inputs)
    job = Job(source, images, wanted, options, paths, fail_under, keep_images, quiet)
    return run_job(job, device, devices)
