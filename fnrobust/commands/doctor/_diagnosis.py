"""Running the checks, and the record of what they found."""

import platform
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ... import __version__, random
from ...errors import InputError, RunError, first_line, printable
from ...files import check_writable, json_text, write_text, writing
from ...parallel import pick_device
from ...speed.switches import ieee_float32
from ._checks import CHECKS, Procedure

FORMAT_VERSION = 1
_PACKAGES = {"torch", "torchvision", "triton", "timm", "numpy"}


@dataclass(frozen=True)
class Check:
    """The outcome of one of the doctor's checks.

    Attributes:
        detail: What was compared and how closely it agreed, or what went wrong.
        speedup: How many times faster this form of the step ran than the eager one in float32.
        remedy: What to do, if the check failed.
        traceback: Where it failed, for a bug report.
    """

    name: str
    ok: bool
    detail: str
    seconds: float
    speedup: float | None = None
    remedy: str | None = None
    traceback: str | None = None

    def __str__(self) -> str:
        text = f"{self.name}: {printable(self.detail)}"
        if not self.ok:
            return _line("FAILED", text) + "\n" + _line("", str(self.remedy))
        if self.speedup is not None:
            text += f" Its speed is {self.speedup:.2f} times that of the eager step."
        return _line("ok", text)


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` found. Printing it gives a line for each check.

    Attributes:
        machine: The devices, and the versions of Python and of the main packages.
        skipped: For each check that did not run, the reason.
    """

    machine: dict[str, Any]
    checks: tuple[Check, ...]
    skipped: dict[str, str]

    @property
    def ok(self) -> bool:
        """Whether every check that ran has passed."""
        return all(check.ok for check in self.checks)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the diagnosis as JSON."""
        fields = {"format_version": FORMAT_VERSION, "ok": self.ok, **asdict(self)}
        check_writable(Path(path))
        with writing(path):
            write_text(Path(path), json_text(fields))

    def __str__(self) -> str:
        return "\n".join([*map(str, self.checks), *_last_lines(self)])


def doctor(
    *,
    device: str | None = None,
    json: str | PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> Diagnosis:
    """Check that training and attacks are right on this machine, and measure the speed-ups.

    This takes about two minutes, and needs no data or network. A failure is recorded with its
    remedy, and is not raised. The call starts two more processes, so a script must make it under
    `if __name__ == "__main__":`.

    Args:
        device: "cpu", "cuda" or "cuda:N". By default CUDA, where there is one.
        json: A file to save the diagnosis in.
        progress: Called with each line of the account as soon as it is known, as `print` can be.
    """
    chosen = pick_device(device)
    say = progress or (lambda line: None)
    if json is not None:
        check_writable(Path(json))
    machine = _machine(chosen)
    say(f"Checking {chosen} ({machine['name']}) with torch {torch.__version__}.")
    checks: list[Check] = []
    skipped = {}
    for name, procedure in CHECKS.items():
        reason = _reason_to_skip(procedure, chosen, checks)
        if reason is None:
            checks.append(_run(name, procedure, chosen))
            say(str(checks[-1]))
        else:
            skipped[name] = reason
    diagnosis = Diagnosis(machine, tuple(checks), skipped)
    for line in _last_lines(diagnosis):
        say(line)
    if json is not None:
        diagnosis.save(json)
    return diagnosis


def _reason_to_skip(procedure: Procedure, device: torch.device, earlier: list[Check]) -> str | None:
    if device.type not in procedure.devices:
        return "It is only for a GPU." if device.type == "cpu" else "It is only for a CPU."
    for check in earlier:
        if check.name in procedure.needs and not check.ok:
            return f'It needs the check "{check.name}" to pass.'
    return None


def _run(name: str, procedure: Procedure, device: torch.device) -> Check:
    began = time.perf_counter()
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            ieee_float32(),
            random.forked(random.key(0), device),
            torch.cuda.device(device.index if device.type == "cuda" else -1),  # -1 does nothing.
        ):
            finding = procedure.run(device)
    except Exception as error:  # Finding out what raises is the purpose.
        detail = first_line(error)
        if not isinstance(error, InputError | RunError):
            detail = f"{type(error).__name__}: {detail}"
        return Check(
            name,
            ok=False,
            detail=detail,
            seconds=time.perf_counter() - began,
            remedy=procedure.remedy,
            traceback=traceback.format_exc(),
        )
    seconds = time.perf_counter() - began
    return Check(name, ok=True, detail=finding.detail, seconds=seconds, speedup=finding.speedup)


def _line(status: str, text: str) -> str:
    """Lines are printed as their checks end, so the status has a fixed width."""
    return f"{status:8}{text}"


def _last_lines(diagnosis: Diagnosis) -> list[str]:
    skipped = [_line("skipped", f"{name}: {why}") for name, why in diagnosis.skipped.items()]
    passed = sum(check.ok for check in diagnosis.checks)
    return [*skipped, f"{passed} of {len(diagnosis.checks)} checks passed."]


def _machine(device: torch.device) -> dict[str, Any]:
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    versions = {"fnrobust": __version__, "python": platform.python_version()}
    for package in metadata.distributions():
        if package.name in _PACKAGES:
            versions[package.name] = package.version
    try:
        gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    except RuntimeError as error:  # A driver that cannot start. The checks say more.
        gpus = [f"unusable: {error}"] * torch.cuda.device_count()
    return {
        "device": str(device),
        "name": gpus[device.index] if device.type == "cuda" else processor,
        "system": platform.platform(),
        "processor": processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpus": gpus,
        "versions": {**versions, "cuda": torch.version.cuda},
    }
