"""A result as plain values: the JSON report, from which every other form is made."""

import json
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._support.errors import check_format
from ._result import Result
from ._statistics import wilson_interval

FORMAT_VERSION = 1
MAX_BYTES = 2**28

IN_MEMORY = "the tensors"
"""The name of inputs that reached the model as they were given."""

Document = dict[str, Any]


def document_of(
    result: Result, *, norm: str, eps: str, classes: Sequence[str], **origin: Any
) -> Document:
    """The report of a result.

    Args:
        norm: The threat model's name.
        eps: The radius as the user wrote it.
        origin: `model`, `data` and `preprocessing`, each a description.
    """
    totals = [
        torch.bincount(result.labels[chosen], minlength=result.classes).tolist()
        for chosen in (slice(None), result.correct, result.robust)
    ]
    in_top5 = (result.clean_top5 == result.labels[:, None]).any(1)
    others = [
        f"At radius {float(r.threat.eps):.6g}: {w}"
        for r in result.curve
        for w in r.warnings
        if w not in result.warnings
    ]
    return {
        "format_version": FORMAT_VERSION,
        "n": result.n,
        **_figure("clean", result.clean_correct, result.n),
        **_figure("robust", result.robust_correct, result.n),
        "top5_accuracy": int(in_top5.sum()) / result.n,
        "suite": result.suite,
        "title": result.title,
        "autoattack": result.autoattack,
        "threat": {"norm": norm, "eps": _number(result.threat.eps), "eps_as_given": eps},
        "warnings": [*result.warnings, *others],
        "stages": [
            {**stage._asdict(), "robust_accuracy": stage.robust_correct / result.n}
            for stage in result.stages
        ],
        "curve": [
            {"eps": float(each.threat.eps), **_figure("robust", each.robust_correct, each.n)}
            for each in result.curve
        ],
        "per_class": [
            {"name": name, "n": n, "clean_correct": clean, "robust_correct": robust}
            for name, n, clean, robust in zip(classes, *totals, strict=True)
            if n
        ],
        "audit": result.audit._asdict(),
        "seed": result.seed,
        "precision": result.precision,
        "flip": result.flip,
        "individual": result.individual,
        "seconds": result.seconds,
        **origin,
        "hashes": {"weights": result.weights_hash, "data": result.data_hash},
        "versions": {
            "fnrobust": __version__,
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in ("torch", "timm", "pillow")},
        },
        "examples": {
            "labels": result.labels.tolist(),
            "clean_predictions": result.clean_predictions.tolist(),
            "predictions": result.predictions.tolist(),
        },
    }


def read_json(path: Path, newest: int) -> Document:
    """A stored document of a version up to `newest`. Call this inside `reading`."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is past the limit of {MAX_BYTES >> 20} MiB")
    document = json.loads(path.read_bytes())
    check_format(path, document["format_version"], newest)
    return document


def describe(report: Document) -> dict[str, str]:
    """What was evaluated and how, in words."""
    model, data, threat, audit = (report[k] for k in ("model", "data", "threat", "audit"))
    facts = {
        "Model": f"{model['name']} ({model['weights']}); normalisation: {model['normalization']}",
        "Data": f"{data['name']}, {data['split']} split, {report['n']:,} images",
        "Preprocessing": report["preprocessing"]["description"]
        + "; flip averaging" * report["flip"],
        "Threat model": f"{threat['norm']}, radius {threat['eps_as_given']}",
        "Attacks": f"{report['title']}, seed {report['seed']}, searched in {report['precision']}",
        "Audit": f"largest perturbation {audit['largest_norm']:.6g}, {audit['nan_count']} NaNs, "
        f"pixels from {audit['min_pixel']:.6g} to {audit['max_pixel']:.6g}",
        "Hashes": ", ".join(f"{k} {(v or 'none')[:12]}" for k, v in report["hashes"].items()),
    }
    unused = ("Threat model", "Attacks", "Audit") if report["suite"] == "clean" else ()
    return {name: text for name, text in facts.items() if name not in unused}


def with_interval(figures: Document, name: str) -> str:
    low, high = figures[f"{name}_interval"]
    return f"{figures[f'{name}_accuracy']:.2%} (95% interval {low:.1%} to {high:.1%})"


def _number(eps: float | torch.Tensor) -> float | None:
    """None stands for radii that differ between examples or pixels."""
    return float(eps) if torch.as_tensor(eps).numel() == 1 else None


def _figure(name: str, correct: int, n: int) -> dict[str, Any]:
    return {
        f"{name}_correct": correct,
        f"{name}_accuracy": correct / n,
        f"{name}_interval": list(wilson_interval(correct, n)),
    }
