"""What a report says: its headline figures, its tables, and the facts that repeat it.

The terminal and the HTML page both show these, so a new result is described here and only here.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from ..words import counted
from ._curves import counts_by_radius, radius_grid
from .confusions import Confusion
from .judgements import Check
from .proofs import PROVERS, ProofMethod
from .results import UNTARGETED, Attacked, ClassCounts, Corruptions, Results, RobustCount
from .statistics import wilson_interval
from .table import Cell, Estimate, Table

_MOST_CLASSES = 40
_MOST_CONFUSIONS = 10
_OUTCOMES = {True: "passed", False: "FAILED", None: "not run"}


class Headline(NamedTuple):
    """One of the main figures. `id` is that of its element on the page."""

    id: str
    caption: str
    value: str
    note: str


class Section(NamedTuple):
    """A table with a title. `id` is that of its element on the page."""

    id: str
    title: str
    table: Table


def headlines(results: Results) -> Iterator[Headline]:
    if results.has_clean_images:
        note = _count_note(results.clean_correct, results.n, results.clean_interval)
        if results.top5_accuracy is not None:
            note += f"; top-5 {results.top5_accuracy:.1%}"
        note += _loss_note(results.clean_loss)
        caption = _of_classifier("Clean accuracy", results.proof)
        yield Headline("clean", caption, f"{results.clean_accuracy:.2%}", note)
    if results.proof is not None:
        yield _proved_headline(results, results.proof)
    if results.is_attacked:
        caption = "Robust accuracy" if results.proof is None else "Robust accuracy at most"
        yield _robust_headline(caption, results, results.adversarial_loss)
    if results.target_reached is not None:
        reached, n = results.target_reached, results.n
        note = f"{_count_note(reached, n, wilson_interval(reached, n))}; {results.goal}"
        yield Headline("reached", "Target reached", f"{reached / n:.2%}", note)
    if results.queries_sent is not None:
        note = f"{results.queries_sent / results.n:,.0f} for an image on average"
        if results.queries is not None:
            note += f", of at most {results.queries:,}"
        yield Headline("queries", "Queries sent", f"{results.queries_sent:,}", note)
    if results.minimum_radii is not None:
        yield _median_headline(results)
    if results.corruptions is not None:
        yield _corruptions_headline(results.corruptions)
    if results.checklist is not None:
        yield _checklist_headline(results.checklist)
    if results.gate is not None:
        yield Headline("gate", "Gate", _OUTCOMES[results.gate.passed], results.gate.reason)


def _count_note(correct: int, n: int, interval: Sequence[float]) -> str:
    low, high = interval
    return f"{correct} of {n}; 95% interval {low:.1%} to {high:.1%}"


def _loss_note(loss: float | None) -> str:
    return "" if loss is None else f"; cross-entropy {loss:.4g}"


def _of_classifier(caption: str, method: ProofMethod | None) -> str:
    return f"{caption} of the smoothed classifier" if method and method.is_smoothing else caption


def _robust_headline(caption: str, attacked: Attacked, loss: float | None) -> Headline:
    count = _count_note(attacked.robust_correct, attacked.n, attacked.robust_interval)
    note = f"{count}; {attacked.title}, {attacked.threat_name}{_loss_note(loss)}"
    return Headline("robust", caption, f"{attacked.robust_accuracy:.2%}", note)


def _proved_headline(results: Results, method: ProofMethod) -> Headline:
    proved, n = sum(results.examples.proved), results.n
    count = _count_note(proved, n, wilson_interval(proved, n))
    note = f"{count}; {method.title}, {results.threat_name}"
    if method.alpha is not None:
        note += f"; each proof may fail with a chance of at most {method.alpha:g}"
    return Headline("proved", _of_classifier("Proved accuracy", method), f"{proved / n:.2%}", note)


def _median_headline(results: Results) -> Headline:
    median, norm = results.median_radius, results.threat.norm
    needs_none = "a misclassified image" if results.goal == UNTARGETED else "a broken clean image"
    note = f"{norm}; {needs_none} counts as 0"
    if median is not None and norm == "linf":
        note = f"{255 * median:.3g}/255, {note}"
    value = "not found" if median is None else f"{median:.4g}"
    return Headline("median", "Median minimum radius", value, note)


def _corruptions_headline(corruptions: Corruptions) -> Headline:
    usual = [row for row in corruptions.rows if not row.extra]
    note = f"the mean of {counted(len(usual), 'corruption')} over the severities"
    if corruptions.extra_mean_accuracy is not None:
        note += f"; {corruptions.extra_mean_accuracy:.1%} on the extra ones"
    value = f"{corruptions.mean_accuracy:.2%}"
    return Headline("corrupted", "Accuracy under corruptions", value, note)


def _checklist_headline(checks: Sequence[Check]) -> Headline:
    outcomes = [check.passed for check in checks if check.passed is not None]
    note = f"{outcomes.count(False)} of {len(outcomes)} checks failed"
    return Headline("checked", "Checklist", _OUTCOMES[all(outcomes)], note)


def sections(results: Results) -> Iterator[Section]:
    if results.per_class:
        yield _classes_section(results)
    if results.confusions:
        yield _confusions_section(results.confusions)
    if results.stages:
        yield _stages_section(results)
    if results.proof is not None:
        yield _verdicts_section(results)
    if results.threats is not None:
        rows = [[member.threat_name, *_robust_cells(member)] for member in results.threats]
        table = Table(["Threat model", "Standing", "Accuracy"], rows)
        yield Section("threats", "Under each threat model alone", table)
    if results.corruptions is not None:
        yield _corruptions_section(results.corruptions)
    if results.checklist is not None:
        yield _checklist_section(results.checklist)
    for place, (name, figures) in enumerate(results.measurements.items()):
        yield from _measurement_sections(f"measurement-{place}", name, figures)


def radius_sections(results: Results) -> Iterator[Section]:
    """The accuracy by radius, for the terminal. The page draws it instead."""
    if results.curve:
        rows = [[f"{point.eps:.6g}", *_robust_cells(point)] for point in results.curve]
        yield Section("curve", "By radius", Table(["Radius", "Standing", "Accuracy"], rows))
    if results.minimum_radii is not None:
        (counts,) = counts_by_radius(results, radius_grid([results], points=10)).values()
        rows = [[f"{radius:.4g}", Estimate(count / results.n)] for radius, count in counts.items()]
        yield Section("radii", "By the minimum radii", Table(["Radius", "Accuracy"], rows))


def _robust_cells(count: RobustCount) -> list[Cell]:
    return [
        count.robust_correct,
        Estimate(count.robust_accuracy, count.robust_interval, spec=".1%"),
    ]


def _percentage(fraction: float) -> Estimate:
    return Estimate(fraction, spec=".1%")


def _classes_section(results: Results) -> Section:
    title = "By class, weakest first"
    if len(results.per_class) > _MOST_CLASSES:
        title = f"By class: the {_MOST_CLASSES} weakest of {len(results.per_class)}"
    header = ["Class", "Images", "Clean" if results.has_clean_images else "Correct"]
    if results.is_attacked:
        header.append("Robust")
    if results.proof is not None:
        header.append("Proved")

    def shares(counts: ClassCounts) -> list[float]:
        robust = counts.robust_correct if results.is_attacked else None
        measured = [
            each for each in (counts.clean_correct, robust, counts.proved) if each is not None
        ]
        return [count / counts.n for count in measured]

    weakest_first = sorted(results.per_class, key=lambda counts: shares(counts)[-1])
    rows: list[list[Cell]] = []
    for counts in weakest_first[:_MOST_CLASSES]:
        rows.append([counts.name, counts.n, *map(_percentage, shares(counts))])
    return Section("classes", title, Table(header, rows))


def _verdicts_section(results: Results) -> Section:
    proved_by, verdicts = results.examples.proved_by or [], results.examples.verdicts or []
    counts = {}
    for prover, words in PROVERS.items():
        if prover in proved_by:
            counts[f"Proved by {words}"] = proved_by.count(prover)
    if not counts:
        counts["Proved"] = 0
    if results.is_attacked:
        counts["Broken"] = verdicts.count("broken")
    counts["Undecided"] = verdicts.count("undecided")
    counts["Misclassified"] = verdicts.count("misclassified")
    rows = [(name, count, _percentage(count / results.n)) for name, count in counts.items()]
    return Section("verdicts", "By verdict", Table(["Verdict", "Images", "Share"], rows))


def _confusions_section(confusions: Sequence[Confusion]) -> Section:
    title = "Which class is turned into which"
    if len(confusions) > _MOST_CONFUSIONS:
        title += f": the {_MOST_CONFUSIONS} surest of {len(confusions)} pairs"
    rows: list[list[Cell]] = []
    for each in confusions[:_MOST_CONFUSIONS]:
        rate = Estimate(each.rate, each.interval, spec=".1%")
        rows.append([each.name, each.into, each.n, each.already, each.turned, rate])
    header = ["Class", "Into", "Images", "Before", "After", "Rate"]
    return Section("confusions", title, Table(header, rows))


def _stages_section(results: Results) -> Section:
    rows = []
    for stage in results.stages:
        accuracy, seconds = _percentage(stage.robust_accuracy), f"{stage.seconds:.1f}"
        rows.append((stage.name, stage.budget, stage.robust_correct, accuracy, seconds))
    title = "Under each attack alone" if results.individual else "After each attack"
    header = ["Attack", "Budget", "Standing", "Accuracy", "Seconds"]
    return Section("stages", title, Table(header, rows))


def _corruptions_section(corruptions: Corruptions) -> Section:
    severities = sorted({each.severity for row in corruptions.rows for each in row.severities})
    rows = []
    for row in corruptions.rows:
        name = f"{row.name} (extra)" if row.extra else row.name
        found = {each.severity: _percentage(each.accuracy) for each in row.severities}
        cells: list[Cell] = [found.get(severity, "") for severity in severities]
        rows.append([name, *cells, _percentage(row.accuracy)])
    header = ["Corruption", *map(str, severities), "Mean"]
    return Section("corruptions", "By corruption and severity", Table(header, rows))


def _checklist_section(checks: Sequence[Check]) -> Section:
    rows = []
    for check in checks:
        claim = check.claim if check.threat is None else f"{check.threat}: {check.claim}"
        rows.append([claim, _OUTCOMES[check.passed], check.finding])
    return Section("checklist", "Checklist", Table(["Check", "Outcome", "Figures"], rows))


def _measurement_sections(
    id: str, name: str, figures: Mapping[str, JsonValue]
) -> Iterator[Section]:
    """Single figures share a table, and a list of dictionaries is a table of its own.

    Other lists, such as a value for each example, are only in the JSON.
    """
    single = [[key, _cell(value)] for key, value in figures.items() if not isinstance(value, list)]
    if single:
        yield Section(id, name, Table([], single))
    for place, (key, value) in enumerate(figures.items()):
        entries = value if isinstance(value, list) else []
        records = [entry for entry in entries if isinstance(entry, dict)]
        header = list(dict.fromkeys(column for record in records for column in record))
        if header:
            rows = [[_cell(record.get(column)) for column in header] for record in records]
            yield Section(f"{id}-{place}", f"{name}: {key}", Table(header, rows))


def _cell(value: JsonValue) -> Cell:
    if isinstance(value, float):
        return Estimate(value, spec=".6g")
    return None if value is None else str(value)


def facts(results: Results) -> Table:
    """What was evaluated and how, in words."""
    model, data = results.model, results.data
    preprocessing = results.preprocessing.description
    if results.flip:
        preprocessing += "; flip averaging"
    texts = {
        "Model": f"{model.name} ({model.weights}); normalisation: {model.normalization}",
        "Data": f"{data.name}, {data.split} split, {counted(results.n, 'image')}",
        "Preprocessing": preprocessing,
    }
    if results.is_attacked:
        texts |= _attack_facts(results)
    if results.proof is not None:
        texts["Threat model"] = results.threat_name
        texts["Proofs"] = results.proof.title
        if results.proof.votes is not None:
            texts["Proofs"] += f", {counted(results.proof.votes, 'vote')}, seed {results.seed}"
    if results.corruptions is not None:
        texts["Corruptions"] = f"{results.corruptions.name}; {results.corruptions.preprocessing}"
    weights_hash = results.hashes.weights or "none"
    texts["Hashes"] = f"weights {weights_hash[:12]}, data {results.hashes.data[:12]}"
    texts["Versions"] = ", ".join(f"{name} {number}" for name, number in results.versions.items())
    return Table([], list(texts.items()))


def _attack_facts(results: Results) -> dict[str, str]:
    texts = {"Threat model": results.threat_name}
    if results.goal != UNTARGETED:
        texts["Goal"] = results.goal
    texts["Attacks"] = f"{results.title}, seed {results.seed}"
    if (precision := f"searched in {results.precision}") not in results.title:
        texts["Attacks"] += f", {precision}"
    if results.budget != 1:
        texts["Attacks"] += f", budget {results.budget:g}"
    if results.transfer_from is not None:
        texts["Source"] = f"{results.transfer_from.name} ({results.transfer_from.weights})"
    if results.surrogate is not None:
        texts["Surrogate"] = f"{results.surrogate.name} ({results.surrogate.weights})"
    if results.survive_rounding is not None and results.adversarial_images:
        images = counted(results.adversarial_images, "adversarial image")
        texts["In 8 bits"] = f"{results.survive_rounding:,} of {images} survive rounding"
    audit = results.audit
    largest = " and ".join(f"{attacked.audit.largest_norm:.6g}" for attacked in results.by_threat)
    texts["Audit"] = (
        f"largest perturbation {largest}, {counted(audit.nan_count, 'NaN')}, "
        f"pixels from {audit.min_pixel:.6g} to {audit.max_pixel:.6g}"
    )
    return texts
