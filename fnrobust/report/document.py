"""A result as plain values: the JSON report, from which every other form is made."""

import json
import math
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..errors import check_format
from ..evaluation import Result
from ..words import counted
from .statistics import wilson_interval

FORMAT_VERSION = 1
MAX_BYTES = 2**28

IN_MEMORY = "the tensors"
"""The name of inputs that reached the model as they were given."""

CORRUPTED = "corrupted"
"""The split of a report that had only corruptions to go on, and pools their images."""

Document = dict[str, Any]


def document_of(
    result: Result, *, threat: Document, classes: Sequence[str], **origin: Any
) -> Document:
    """The report of a result.

    Args:
        threat: The threat model's `norm`, and its radius as the user wrote it, `eps_as_given`.
        origin: `model`, `data` and `preprocessing`, each a description, and any other fields.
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
        **_attacked(result, threat),
        "top5_accuracy": int(in_top5.sum()) / result.n,
        "warnings": [*result.warnings, *others],
        "curve": [
            {"eps": float(each.threat.eps), **_figure("robust", each.robust_correct, each.n)}
            for each in result.curve
        ],
        "per_class": [
            {"name": name, "n": n, "clean_correct": clean, "robust_correct": robust}
            for name, n, clean, robust in zip(classes, *totals, strict=True)
            if n
        ],
        **_minimum(result),
        "budget": result.budget,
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


def _attacked(result: Result, threat: Document) -> Document:
    """The fields that a union has for each of its threat models too."""
    return {
        **_figure("robust", result.robust_correct, result.n),
        "suite": result.suite,
        "title": result.title,
        "autoattack": result.autoattack,
        "threat": {"norm": threat["norm"], "eps": _number(result.threat.eps), **threat},
        "stages": [
            {**stage._asdict(), "robust_accuracy": stage.robust_correct / result.n}
            for stage in result.stages
        ],
        "spending": [{"passes": at, "robust_correct": count} for at, count in result.spending],
        "audit": result.audit._asdict(),
    }


def _minimum(result: Result) -> Document:
    if result.minimum_radii is None:
        return {}
    found: list[Any] = [result.median_radius, *result.minimum_radii.tolist()]
    median, *radii = (radius if math.isfinite(radius) else None for radius in found)
    return {"median_radius": median, "minimum_radii": radii}


def union_fields(
    report: Document, results: Sequence[Result], threats: Sequence[Document]
) -> Document:
    """What to add to the report of a union, and to replace in it."""
    given = ",".join(f"{threat['norm']}:{threat['eps_as_given']}" for threat in threats)
    return {
        "threat": {"norm": "union", "eps": None, "eps_as_given": given},
        "audit": {**report["audit"], "largest_norm": None},
        "threats": [
            {**_attacked(result, threat), "predictions": result.predictions.tolist()}
            for result, threat in zip(results, threats, strict=True)
        ],
    }


def threats_of(report: Document) -> list[Document]:
    """The figures under each threat model: those of a union's members, or the report's own."""
    return [] if report["suite"] == "clean" else report.get("threats", [report])


def threat_name(figures: Document) -> str:
    """Such as "linf 8/255", or "the union of linf 8/255, l2 0.5"."""
    if "threats" in figures:
        return f"the union of {', '.join(map(threat_name, figures['threats']))}"
    return f"{figures['threat']['norm']} {figures['threat']['eps_as_given']}"


def has_clean_images(report: Document) -> bool:
    return report["data"]["split"] != CORRUPTED


def corruption_table(report: Document) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of the accuracy under each corruption and severity."""
    rows = report["corruptions"]["rows"] if "corruptions" in report else []
    severities = sorted({each["severity"] for row in rows for each in row["severities"]})
    table = []
    for row in rows:
        found = {each["severity"]: f"{each['accuracy']:.1%}" for each in row["severities"]}
        name = row["name"] + " (extra)" * row["extra"]
        table.append([name, *(found.get(at, "") for at in severities), f"{row['accuracy']:.1%}"])
    return ["Corruption", *map(str, severities), "Mean"], table


def corruption_note(report: Document) -> str:
    """What the mean over corruptions covers."""
    found = report["corruptions"]
    count, extra = sum(not row["extra"] for row in found["rows"]), found["extra_mean_accuracy"]
    apart = "" if extra is None else f"; {extra:.1%} on the extra ones"
    return f"the mean of {counted(count, 'corruption')} over the severities{apart}"


def median_radius(report: Document) -> str:
    median = report["median_radius"]
    if median is None:
        return "not found"
    return f"{median:.4g}" + f" = {255 * median:.3g}/255" * (report["threat"]["norm"] == "linf")


def read_json(path: Path, newest: int) -> Document:
    """A stored document of a version up to `newest`. Call this inside `reading`."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is past the limit of {MAX_BYTES >> 20} MiB")
    document = json.loads(path.read_bytes())
    check_format(path, document["format_version"], newest)
    return document


def describe(report: Document) -> dict[str, str]:
    """What was evaluated and how, in words."""
    model, data, audit = (report[k] for k in ("model", "data", "audit"))
    largest = " and ".join(f"{each['audit']['largest_norm']:.6g}" for each in threats_of(report))
    source, corruptions = report.get("transfer_from"), report.get("corruptions")
    budget = report.get("budget", 1)
    facts = {
        "Model": f"{model['name']} ({model['weights']}); normalisation: {model['normalization']}",
        "Data": f"{data['name']}, {data['split']} split, {counted(report['n'], 'image')}",
        "Preprocessing": report["preprocessing"]["description"]
        + "; flip averaging" * report["flip"],
        "Threat model": threat_name(report)
        if "threats" in report
        else "{norm}, radius {eps_as_given}".format_map(report["threat"]),
        "Attacks": f"{report['title']}, seed {report['seed']}, searched in {report['precision']}"
        + f", budget {budget:g}" * (budget != 1),
        "Source": source and f"{source['name']} ({source['weights']})",
        "Corruptions": corruptions and f"{corruptions['name']}; {corruptions['preprocessing']}",
        "Audit": f"largest perturbation {largest}, {counted(audit['nan_count'], 'NaN')}, "
        f"pixels from {audit['min_pixel']:.6g} to {audit['max_pixel']:.6g}",
        "Hashes": ", ".join(f"{k} {(v or 'none')[:12]}" for k, v in report["hashes"].items()),
    }
    unused = ("Threat model", "Attacks", "Audit") if report["suite"] == "clean" else ()
    return {name: text for name, text in facts.items() if text and name not in unused}


def interval(figures: Document, name: str) -> str:
    return "95% interval {:.1%} to {:.1%}".format(*figures[f"{name}_interval"])


def with_interval(figures: Document, name: str) -> str:
    return f"{figures[f'{name}_accuracy']:.2%} ({interval(figures, name)})"


def _number(eps: float | torch.Tensor) -> float | None:
    """None stands for radii that differ between examples or pixels."""
    return float(eps) if torch.as_tensor(eps).numel() == 1 else None


def _figure(name: str, correct: int, n: int) -> dict[str, Any]:
    return {
        f"{name}_correct": correct,
        f"{name}_accuracy": correct / n,
        f"{name}_interval": list(wilson_interval(correct, n)),
    }
