"""Reports and comparisons of earlier releases, as today's plain data.

Both formats are still at version 1, because fields have only been added. These functions work out
the fields that an earlier release did not write.
"""

from typing import Any

_COLUMN_KINDS = {
    "Clean": "clean",
    "Union": "union",
    "Median radius": "radius",
    "Corruptions": "corruptions",
}


def upgrade_report(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the warnings' codes, each example's verdict, and `n` beside every count."""
    stored = {"warning_codes": ["uncoded"] * len(stored["warnings"]), **stored}
    if "correct" in stored["examples"]:
        return stored
    n, examples = stored["n"], stored["examples"]
    labels = examples["labels"]
    report = _upgrade_attack(stored, n)
    report["curve"] = [{**point, "n": n} for point in stored["curve"]]
    if "threats" in stored:
        report["threats"] = [_upgrade_attack(member, n) for member in stored["threats"]]
    report["examples"] = {
        **examples,
        "correct": _matches(examples["clean_predictions"], labels),
        "robust": _matches(examples["predictions"], labels),
    }
    return report


def _upgrade_attack(figures: dict[str, Any], n: int) -> dict[str, Any]:
    stages = [{**stage, "n": n} for stage in figures["stages"]]
    return {"spending": [], **figures, "n": n, "stages": stages}


def _matches(predictions: list[int], labels: list[int]) -> list[bool]:
    return [prediction == label for prediction, label in zip(predictions, labels, strict=True)]


def upgrade_comparison(stored: dict[str, Any]) -> dict[str, Any]:
    """Give every row its columns, and every column its kind."""
    return {**stored, "rows": [_upgrade_row(row) for row in stored["rows"]]}


def _upgrade_row(row: dict[str, Any]) -> dict[str, Any]:
    if "columns" not in row:  # Version 0.1 had two figures, and no curves.
        row = {**row, "title": row["attack"], "columns": _two_columns(row), "curves": {}}
    columns = {
        name: {"kind": _COLUMN_KINDS.get(name, "threat"), **column}
        for name, column in row["columns"].items()
    }
    return {**row, "columns": columns}


def _two_columns(row: dict[str, Any]) -> dict[str, Any]:
    return {
        kind.title(): {
            "mean": row[f"{kind}_accuracy"],
            "interval": row[f"{kind}_interval"],
            "deviation": None,
            "values": [],
            "runs": [],
        }
        for kind in ("clean", "robust")
        if row[f"{kind}_accuracy"] is not None
    }
