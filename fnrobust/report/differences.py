"""Tests of whether two rows of a comparison differ.

Two single runs are paired example by example (McNemar's test). Rows of several runs are compared
over those runs (Welch's test).
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pydantic import computed_field

from ..words import counted
from .record import Record
from .results import ADDED, IN_MEMORY, Examples, Model, Results
from .statistics import holm, mcnemar, paired_interval, welch

_ATTACKED_DIFFERENTLY = "They were attacked differently, so robust accuracy is not compared."


class Significance(Record):
    """One test of a difference in accuracy, with the 95% interval of a paired one."""

    test: str
    difference: float
    interval: list[float] | None = None
    p: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def significant(self) -> bool:
        return self.p < 0.05


class Difference(Record):
    """How the row `b` differs from the row `a`.

    Attributes:
        same_predictions: The share of clean images to which two single runs give the same class.
        soft_cross_entropy: That of b's outputs under a's, if both models were at hand.
        note: Why something was not tested.
    """

    a: str
    b: str
    shared_examples: int | None = None
    clean: Significance | None = None
    robust: Significance | None = None
    proved: Significance | None = None
    same_predictions: float | None = None
    soft_cross_entropy: float | None = None
    note: str | None = None


class _Attack(NamedTuple):
    """All that must be equal for two robust accuracies to be compared or averaged."""

    suite: str
    stages: list[tuple[str, str]]
    threats: list[object]
    goal: str
    bits: int | None
    transfer_from: Model | None
    budget: float
    queries: int | None
    by_queries: list[str]
    method: str | None


def differences_of(
    rows: Mapping[str, Sequence[Results]], pairs: Sequence[tuple[str, str]]
) -> list[Difference]:
    """Test each pair of rows, with p-values adjusted for the number of pairs."""
    found = [
        _difference(a, b, attacked_like_the_first(rows[a]), attacked_like_the_first(rows[b]))
        for a, b in pairs
    ]
    for accuracy in ("clean", "robust", "proved"):
        tested = [place for place, difference in enumerate(found) if accuracy in difference]
        adjusted = holm([found[place][accuracy].p for place in tested])
        for place, p in zip(tested, adjusted, strict=True):
            test = found[place][accuracy].model_copy(update={"p": p})
            found[place] = found[place].model_copy(update={accuracy: test})
    return found


def attacked_like_the_first(evaluations: Sequence[Results]) -> list[Results]:
    """One evaluation for each run of a row. The others may be of the same runs again."""
    first = _attack_of(evaluations[0])
    return [results for results in evaluations if _attack_of(results) == first]


def paired_test(a: Sequence[bool], b: Sequence[bool]) -> Significance:
    """McNemar's test on whether each of the first examples, which both have, is right."""
    outcomes = list(zip(a, b, strict=False))
    gained, lost = outcomes.count((False, True)), outcomes.count((True, False))
    return Significance(
        test=f"McNemar on {counted(len(outcomes), 'shared example')}",
        difference=(gained - lost) / len(outcomes),
        interval=list(paired_interval(gained, lost, len(outcomes))),
        p=mcnemar(gained, lost),
    )


def _difference(a: str, b: str, runs_a: Sequence[Results], runs_b: Sequence[Results]) -> Difference:
    first, second = runs_a[0], runs_b[0]
    if not _share_examples(first, second):
        note = "They were evaluated on different examples, so nothing is tested."
        return Difference(a=a, b=b, note=note)

    are_single = len(runs_a) == 1 and len(runs_b) == 1

    def test(outcomes: Callable[[Examples], Sequence[bool]]) -> Significance | None:
        if are_single:
            return paired_test(outcomes(first.examples), outcomes(second.examples))
        return _test_over_seeds(
            [statistics.fmean(outcomes(run.examples)) for run in runs_a],
            [statistics.fmean(outcomes(run.examples)) for run in runs_b],
        )

    same_attack = _attack_of(first) == _attack_of(second)
    # Proofs by different methods are both true, so those of one threat model can be compared.
    same_threat = first.threat.identity == second.threat.identity
    robust = proved = None
    if same_attack and first.is_attacked:
        robust = test(lambda examples: examples.robust or [])
    if same_threat and first.proof is not None and second.proof is not None:
        proved = test(lambda examples: examples.proved)
    has_attack = first.is_attacked or second.is_attacked
    return Difference(
        a=a,
        b=b,
        shared_examples=min(first.n, second.n),
        clean=test(lambda examples: examples.correct),
        robust=robust,
        proved=proved,
        same_predictions=_share_of_same_predictions(first, second) if are_single else None,
        note=_ATTACKED_DIFFERENTLY if has_attack and not same_attack else None,
    )


def _test_over_seeds(a: Sequence[float], b: Sequence[float]) -> Significance | None:
    p = welch(a, b)
    if p is None:
        return None
    difference = statistics.fmean(b) - statistics.fmean(a)
    return Significance(test="Welch's t over seeds", difference=difference, p=p)


def _share_of_same_predictions(a: Results, b: Results) -> float:
    pairs = zip(a.examples.clean_predictions, b.examples.clean_predictions, strict=False)
    return statistics.fmean(one == other for one, other in pairs)


def _share_examples(a: Results, b: Results) -> bool:
    """Whether the examples of the shorter evaluation are the first ones of the longer."""
    shared = min(a.n, b.n)
    if a.examples.labels[:shared] != b.examples.labels[:shared]:
        return False
    if a.hashes.data == b.hashes.data:
        return True
    if a.examples.images is not None and b.examples.images is not None:
        return a.examples.images[:shared] == b.examples.images[:shared]
    return a.data == b.data and a.data.name != IN_MEMORY


def _attack_of(results: Results) -> _Attack | None:
    """A named suite is one attack, even where it ran other stages for another model.

    The suite of queries is not, since scores and labels get attacks of unlike strength.
    """
    if not results.is_attacked and results.proof is None:
        return None
    listed = results.stages if results.suite == "custom" else []
    return _Attack(
        suite=results.suite,
        stages=[(stage.name, stage.budget) for stage in listed if ADDED not in stage.budget],
        threats=[attacked.threat.identity for attacked in results.by_threat or [results]],
        goal=results.goal,
        bits=results.bits,
        transfer_from=results.transfer_from,
        budget=results.budget,
        queries=results.queries,
        by_queries=[stage.name for stage in results.stages if results.suite == "queries"],
        method=None if results.proof is None else results.proof.title,
    )
