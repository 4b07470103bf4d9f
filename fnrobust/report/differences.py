"""Reports side by side. A group holds one report, or one for each seed of a setting."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ..evaluation.result import ADDED
from ..words import counted
from .document import IN_MEMORY, Document, threats_of
from .statistics import holm, mcnemar, paired_interval, welch

_PREDICTIONS = {"clean": "clean_predictions", "robust": "predictions"}


def differences(
    groups: Mapping[str, Sequence[Document]], pairs: Sequence[tuple[str, str]]
) -> list[dict[str, Any]]:
    """How b differs from a in each pair, with p-values adjusted for the number of pairs."""
    found = [{"a": a, "b": b, **_difference(groups[a], groups[b])} for a, b in pairs]
    for kind in _PREDICTIONS:
        tests: list[Any] = [each[kind] for each in found if kind in each]
        for test, p in zip(tests, holm([test["p"] for test in tests]), strict=True):
            test.update(p=p, significant=p < 0.05)
    return found


def _difference(a: Sequence[Document], b: Sequence[Document]) -> dict[str, Any]:
    a, b = alike(a), alike(b)
    first, second = a[0], b[0]
    shared = min(first["n"], second["n"])
    labels = first["examples"]["labels"][:shared]
    if not _same_images(first, second) or labels != second["examples"]["labels"][:shared]:
        return {"note": "They were evaluated on different examples, so nothing is tested."}
    result: dict[str, Any] = {"shared_examples": shared}
    attacks = [_attack(first), _attack(second)]
    kinds = list(_PREDICTIONS) if attacks[0] and attacks[0] == attacks[1] else ["clean"]
    if attacks[0] != attacks[1]:
        result["note"] = "They were attacked differently, so robust accuracy is not compared."
    for kind in kinds:
        if len(a) == len(b) == 1:
            result[kind] = _paired(
                labels, *(r["examples"][_PREDICTIONS[kind]] for r in (first, second))
            )
            continue
        samples = [[report[f"{kind}_accuracy"] for report in group] for group in (a, b)]
        if (p := welch(*samples)) is not None:
            change = statistics.fmean(samples[1]) - statistics.fmean(samples[0])
            result[kind] = {"test": "Welch's t over seeds", "difference": change, "p": p}
    if len(a) == len(b) == 1:
        pairs = zip(*(r["examples"]["clean_predictions"] for r in (first, second)), strict=False)
        result["same_predictions"] = sum(u == v for u, v in pairs) / shared
    return result


def _same_images(a: Document, b: Document) -> bool:
    """Whether the shorter report's images are the first ones of the longer."""
    if a["hashes"]["data"] == b["hashes"]["data"]:
        return True
    if "images" in a["examples"] and "images" in b["examples"]:
        pairs = zip(a["examples"]["images"], b["examples"]["images"], strict=False)
        return all(u == v for u, v in pairs)
    return a["data"] == b["data"] and a["data"]["name"] != IN_MEMORY


def _attack(report: Document) -> tuple[Any, ...] | None:
    """A named suite is one attack, even where it ran other stages for another model."""
    if report["suite"] == "clean":
        return None
    listed = report["stages"] if report["suite"] == "custom" else []
    stages = [(s["name"], s["budget"]) for s in listed if ADDED not in s["budget"]]
    threats = [identity_of(each["threat"]) for each in threats_of(report)]
    return report["suite"], stages, threats, report.get("transfer_from"), report.get("budget", 1)


def identity_of(threat: Document) -> tuple[Any, ...]:
    radius = threat["eps_as_given"] if threat["eps"] is None else threat["eps"]
    return threat["norm"], threat.get("factory"), radius


def alike(reports: Sequence[Document]) -> list[Document]:
    """Those that were attacked as the first was. The others may be of the same runs again."""
    return [report for report in reports if _attack(report) == _attack(reports[0])]


def _paired(labels: Sequence[int], a: Sequence[int], b: Sequence[int]) -> dict[str, Any]:
    outcomes = [(u == y, v == y) for y, u, v in zip(labels, a, b, strict=False)]
    gained, lost = outcomes.count((False, True)), outcomes.count((True, False))
    return {
        "test": f"McNemar on {counted(len(labels), 'shared example')}",
        "difference": (gained - lost) / len(labels),
        "interval": list(paired_interval(gained, lost, len(labels))),
        "p": mcnemar(gained, lost),
    }
