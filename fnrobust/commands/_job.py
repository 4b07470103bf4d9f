"""One call of `evaluate` or `certify`: run it on its processes, and write its files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .. import parallel
from ..errors import InputError
from ..evaluation import Options
from ..opening import ModelSource
from ..report.pngs import check_png_folder, check_pngs
from ..report.report import Report
from ..runs.launch import must_spread, spread
from ._gate import enforce_gate, with_gate
from ._outputs import figure_suffix, refuse_overwriting_inputs, saving
from .cases.case import Case, device_for, open_case
from .cases.choices import DataChoice, MeasurementChoice
from .cases.measure import measure_case
from .cases.progress import silenced


@dataclass(frozen=True)
class Files:
    """The files of one call.

    Attributes:
        pngs: `adversarial`, if it names a folder.
        inputs: The keywords that may name a file that is read, which no output may replace.
    """

    json: Path | None
    html: Path | None
    adversarial: Path | None
    pngs: Path | None
    figure: Path | None
    state: Path | None
    inputs: Sequence[object]

    @property
    def needs_images(self) -> bool:
        return self.adversarial is not None or self.pngs is not None


@dataclass(frozen=True)
class Job:
    """All that one call asks for. Each process gets a copy."""

    model: ModelSource
    data: DataChoice
    wanted: MeasurementChoice
    options: Options
    files: Files
    fail_under: float | None
    keep_images: bool
    quiet: bool


def run_job(job: Job, device: str | torch.device | None, devices: int | None) -> Report:
    """The job's report. A gate that fails is raised, once the files are written."""
    place = device_for(device, job.model, job.data.data)
    if device is None and place and (must_spread(devices) or "LOCAL_RANK" in os.environ):
        place = place.partition(":")[0]  # Each process adds its rank to the device's number.
    if must_spread(devices):
        report = spread(_run, {"job": job, "device": place}, devices, place)
    else:
        report = _run(job, place)
    enforce_gate(report)
    return report


def _run(job: Job, device: str | None) -> Report:
    """The work of one process."""
    files, total_batch_size = job.files, job.options.batch_size
    proof = job.wanted.proof
    # One process may wait for all the time that another has for an image.
    patience = parallel.TIMEOUT + ((proof and proof.timeout) or 0)
    with silenced(job.quiet), parallel.join(device, timeout=patience) as world:
        with world.together():
            case = open_case(job.model, job.data, job.wanted, world.device)
            _check_files(files, case, job.wanted.bits)
        batch_size = None if total_batch_size is None else max(total_batch_size // world.size, 1)
        options = replace(job.options, world=world, batch_size=batch_size, state=files.state)
        keep_images = job.keep_images or files.needs_images
        report = measure_case(case, options, keep_images=keep_images, quiet=job.quiet)
    if job.fail_under is not None:
        report.results = with_gate(report.results, job.fail_under)
    outputs = [
        (files.json, ".json"),
        (files.html, ".html"),
        (files.adversarial, ".npz"),
        (files.figure, figure_suffix(files.figure)),
    ]
    for path, suffix in outputs:
        if path is not None and world.rank == 0:
            with saving(path, report):
                report.save(path, suffix=suffix)
    if files.pngs is not None and world.rank == 0:
        with saving(files.pngs, report):
            report.save_pngs(files.pngs)
    if not job.keep_images:
        report.drop_images()
    return report


def _check_files(files: Files, case: Case, bits: int | None) -> None:
    """Refuse outputs that this case cannot give, or that would replace what it reads."""
    if case.attack is None and (files.needs_images or files.figure):
        raise InputError("--adversarial and --figure need an attack, and so need --data.")
    radii = [torch.as_tensor(threat.model.eps) for threat in case.threats]
    if files.figure and all(radius.numel() > 1 for radius in radii):
        raise InputError("--figure needs a radius that is one number.")
    if files.pngs is not None:
        check_pngs(bits, case.inputs.x.shape)
        if files.pngs.resolve().is_relative_to(Path(case.inputs.data.name).expanduser().resolve()):
            raise InputError(f"{files.pngs} lies within the data, where it could pass for a class.")
        check_png_folder(files.pngs)
    factories = [threat.factory for threat in case.threats]
    refuse_overwriting_inputs(
        [files.json, files.html, files.adversarial, files.figure, files.state],
        [*files.inputs, *factories, case.inputs.data.name],
    )
