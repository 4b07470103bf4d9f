"""Accuracy on corrupted copies of the test images (Hendrycks & Dietterich 2019)."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from ...goals import predictions
from ...report import results
from ..engine.engine import Engine, Measurement
from ..inputs.examples import LabelledImages
from ..inputs.model import true_float32
from ..result import in_top_k


class CorruptedSet(NamedTuple):
    """The test images under one corruption, at one severity.

    Attributes:
        extra: The published mean leaves this corruption out.
        fingerprint: Changes if the images do.
    """

    name: str
    severity: int
    extra: bool
    examples: LabelledImages
    fingerprint: str


class CorruptionsResult(NamedTuple):
    """The accuracies, and for each set the five likeliest classes of its images, best first."""

    figures: results.Corruptions
    top5: list[Tensor]


@dataclass(frozen=True)
class Corruptions(Measurement[CorruptionsResult]):
    """Classify sets of corrupted images.

    Attributes:
        folder: Where they come from.
        preprocessing: How they were prepared, in words.
    """

    sets: Sequence[CorruptedSet]
    folder: str
    preprocessing: str

    def run(self, engine: Engine) -> CorruptionsResult:
        engine.open_journal({"data": self.folder, "preprocessing": self.preprocessing})
        engine.check_model(partial(self._probe, engine), "clean")

        def classify(x: Tensor, y: Tensor, key: Tensor) -> dict[str, Tensor]:
            logits = engine.logits(x)
            top5 = logits.topk(min(5, logits.shape[1])).indices
            top5[:, 0] = predictions(logits)  # This is −1 for NaN.
            return {"classes": top5.int()}

        top5 = []
        for each in self.sets:
            name = f"{each.name}/{each.severity}/{each.fingerprint}"
            stage = f"{each.name} {each.severity}"
            found = engine.map(name, classify, examples=each.examples, stage=stage)
            top5.append(found["classes"].long())
        return CorruptionsResult(self._figures(top5), top5)

    @torch.no_grad()
    def _probe(self, engine: Engine) -> dict[str, list[Tensor]]:
        """The logits of the first two images."""
        examples, device = self.sets[0].examples, engine.world.device
        rows = torch.arange(min(len(examples.y), 2))
        with closing(examples.batches(rows, len(rows), device)) as batches, true_float32(device):
            return {"logits": [engine.model.unflipped(next(batches))]}

    def _figures(self, top5: Sequence[Tensor]) -> results.Corruptions:
        severities: dict[tuple[str, bool], list[results.Severity]] = {}
        for each, ranked in zip(self.sets, top5, strict=True):
            correct = int(in_top_k(ranked, each.examples.y, 1).sum())
            counts = results.Severity(severity=each.severity, n=len(ranked), correct=correct)
            severities.setdefault((each.name, each.extra), []).append(counts)
        rows = []
        for (name, extra), found in severities.items():
            accuracy = fmean(severity.accuracy for severity in found)
            rows.append(
                results.Corruption(name=name, extra=extra, severities=found, accuracy=accuracy)
            )
        extras = [row.accuracy for row in rows if row.extra]
        return results.Corruptions(
            name=self.folder,
            preprocessing=self.preprocessing,
            mean_accuracy=fmean(row.accuracy for row in rows if not row.extra),
            extra_mean_accuracy=fmean(extras) if extras else None,
            rows=rows,
        )
