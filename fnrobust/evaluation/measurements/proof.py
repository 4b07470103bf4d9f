"""Proofs that no allowed perturbation breaks an image.

The cheapest work comes first, and each step gets only the images that are still open: intervals on
whole batches, then attacks, and then bounds and branching on one image at a time.
"""

import math
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ... import bounds
from ...errors import InputError, check_range, unknown
from ...goals import MISCLASSIFICATION
from ...proofs import Deadline, prove
from ...report.proofs import ProofMethod
from ...threats import ThreatModel
from ..engine.engine import Engine, Measurement
from ..engine.identity import PROBED_IMAGES, content_digest
from ..engine.journal import Record
from ..engine.options import Options
from ..inputs.examples import Examples
from ..result import Result, StageResult
from ..search.finds import Find
from ..search.gradients import can_search_at_random
from ..search.verdicts import Verdicts
from ..suites.suite import Choice
from ._proved import (
    check_consistent,
    check_provable,
    refuse_randomised,
    with_attack,
    with_finds,
    with_proofs,
)
from ._unaided import Unaided
from .robustness import Robustness

TIMEOUTS = {"auto": 5.0, "ibp": math.inf, "crown": 60.0}
"""The methods, and the seconds that each has for an image by default."""

LONGEST_TIMEOUT = 86_400

_Bound = Literal["ibp", "crown"]
_RECHECKED = 32  # The narrowest proofs by intervals are attacked too, as a check of the bounds.
_PROVERS = "crown", "slopes", "branching"


@dataclass(frozen=True)
class Proof(Measurement[Result]):
    """Prove each correct image robust, or break it, or leave it undecided.

    The result has the `proofs`. Without `auto` nothing is attacked, and its suite is "clean".

    Attributes:
        threat: Linf or L2, with one radius.
        method: "auto" bounds, attacks and branches. "ibp" and "crown" give that bound alone.
        timeout: The seconds that `auto` may spend on an image that the attacks leave, by default 5.
            "crown" has 60 by default. After that, the remaining layers keep their intervals.
        suite: The attacks of `auto`. By default "fast", or "short" for inputs that are no images.
    """

    threat: ThreatModel
    method: str = "auto"
    _: KW_ONLY
    timeout: float | None = None
    suite: Choice | None = None

    def __post_init__(self) -> None:
        if self.method not in TIMEOUTS:
            raise unknown("method", self.method, TIMEOUTS)
        check_range("The timeout, in seconds,", self.timeout, above=0, at_most=LONGEST_TIMEOUT)
        if self.method == "ibp" and self.timeout is not None:
            raise InputError("Intervals take one pass, so a timeout would have no effect.")
        if self.method != "auto" and self.suite is not None:
            raise InputError(f"The method {self.method} makes no attack, so it takes no suite.")
        check_provable(self.threat)

    @property
    def _seconds(self) -> float:
        return TIMEOUTS[self.method] if self.timeout is None else self.timeout

    def check(self, examples: Examples, options: Options) -> None:
        self._robustness(examples).check(examples, options)

    def run(self, engine: Engine) -> Result:
        refuse_randomised(engine.model)
        examples = engine.examples.under(self.threat, MISCLASSIFICATION)
        with engine.world.together():
            graph = bounds.trace(engine.model, examples.first(PROBED_IMAGES, engine.world.device))
        clean = engine.run(Robustness(self.threat, "clean"))

        intervals = partial(self._least_margins, graph, "ibp")
        margins = _map(engine, graph, "intervals", intervals, examples)["margin"]
        proved = margins > 0
        proved_by = dict.fromkeys(_rows(proved).tolist(), "intervals")
        left = _rows(clean.correct & ~proved)

        if self.method == "crown" and len(left):
            crown = partial(self._least_margins, graph, "crown")
            found = _map(engine, graph, "CROWN", crown, examples.take(left))
            proved_by |= dict.fromkeys(left[found["margin"] > 0].tolist(), "crown")
        if self.method != "auto":
            timeout = self._seconds if self.method == "crown" else None
            return with_proofs(clean, ProofMethod(method=self.method, timeout=timeout), proved_by)

        narrowest = _rows(proved)[margins[proved].argsort(stable=True)[:_RECHECKED]]
        pgd = Unaided(self.threat, "pgd")
        check_consistent(_attacked(engine, pgd, narrowest, clean, "check of proofs"), proved_by)

        result = _attacked(engine, self._robustness(examples), left, clean, "not yet proved")
        result, more = self._branch(engine, graph, examples, _rows(result.robust & ~proved), result)
        proved_by |= more
        if len(proved_by) == result.robust_correct:  # The count is exact, however attacks fared.
            result = replace(result, warnings=clean.warnings)
        return with_proofs(result, ProofMethod(method="auto", timeout=self._seconds), proved_by)

    def _least_margins(
        self, graph: bounds.Graph, method: _Bound, x: Tensor, y: Tensor, key: Tensor
    ) -> Record:
        deadline = Deadline.after(self._seconds)
        margins = bounds.proved_margins(
            graph, x, y, self.threat, method=method, out_of_time=deadline.has_passed
        )
        return {"margin": margins.amin(1)}

    def _robustness(self, examples: Examples) -> Robustness:
        if self.method != "auto":
            return Robustness(self.threat, "clean")
        usual = "fast" if can_search_at_random(self.threat, examples.shape) else "short"
        return Unaided(self.threat, usual if self.suite is None else self.suite)

    def _branch(
        self, engine: Engine, graph: bounds.Graph, examples: Examples, rows: Tensor, result: Result
    ) -> tuple[Result, dict[int, str]]:
        """The result, with the adversarial images that branching finds, and what it proves."""

        def decide(x: Tensor, y: Tensor, key: Tensor) -> Record:
            start = time.perf_counter()
            proved_by, adversarial = prove(graph, x[0], int(y), self.threat, seconds=self._seconds)
            return {
                "prover": torch.tensor([_PROVERS.index(proved_by) if proved_by else -1]),
                "candidate": x if adversarial is None else adversarial[None],
                "seconds": torch.tensor([time.perf_counter() - start]),
            }

        proved_by, finds, seconds = {}, [], 0.0
        if len(rows):
            found = _map(engine, graph, "branching", decide, examples.take(rows))
            for row, prover in zip(rows.tolist(), found["prover"].tolist(), strict=True):
                if prover >= 0:
                    proved_by[row] = _PROVERS[prover]
            finds = self._confirmed(engine, examples, rows, found["candidate"])
            seconds = float(found["seconds"].sum())
        standing = result.robust_correct - len(finds)
        stage = StageResult("branching", f"{self._seconds:g} s an image", standing, seconds, 0, 0)
        return with_finds(result, stage, finds), proved_by

    def _confirmed(
        self, engine: Engine, examples: Examples, rows: Tensor, candidates: Tensor
    ) -> list[Find]:
        """The candidates that lie within the threat model, and fool the model itself."""
        verdicts, device = Verdicts(engine, MISCLASSIFICATION), engine.world.device
        finds = []
        for part, z in zip(*map(engine.batching.split, (rows, candidates)), strict=True):
            x, y = examples.images(part, device), examples.y[part].to(device)
            finds += verdicts.confirm(self.threat, x, y, z.to(device), part, part)[0]
        return finds


def _map(
    engine: Engine,
    graph: bounds.Graph,
    stage: str,
    function: Callable[[Tensor, Tensor, Tensor], Record],
    examples: Examples,
) -> Record:
    """`Engine.map`, whose records are resumed only for exactly this graph.

    A state knows a model by its weights and by a few of its outputs. That is too little for proofs.
    """
    name = f"{stage} {engine.world.first(content_digest(graph))}"
    is_slow = stage != "intervals"
    return engine.map(name, function, examples=examples, stage=stage, one_by_one=is_slow)


def _attacked(
    engine: Engine, attack: Robustness, rows: Tensor, result: Result, purpose: str
) -> Result:
    """The result, with what an attack finds for these rows. `purpose` is shown as progress."""
    if not len(rows) or engine.model.outputs.fault:  # No attack can follow such outputs.
        return result
    on_rows = replace(engine, examples=engine.examples.take(rows))
    return with_attack(result, rows, on_rows.run(attack, stage_prefix=f"{purpose}, "))


def _rows(chosen: Tensor) -> Tensor:
    return chosen.nonzero().flatten()
