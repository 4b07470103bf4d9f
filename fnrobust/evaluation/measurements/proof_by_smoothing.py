"""Randomised smoothing as a `Result`, in which every figure is of the smoothed classifier."""

import math
from dataclasses import KW_ONLY, dataclass, replace

import torch

from ...report.caveats import Caveat
from ...report.proofs import ProofMethod
from ...threats import ThreatModel
from ..engine.engine import Engine, Measurement
from ..engine.options import Options
from ..inputs.examples import Examples
from ..result import Result
from ..suites import checks
from ._proved import check_provable, refuse_randomised, with_proofs
from .robustness import Robustness
from .smoothing import MOST_VOTES, Smoothing, l2_radius

SIGMA = 0.25


@dataclass(frozen=True)
class ProofBySmoothing(Measurement[Result]):
    """Prove the class that the model gives most often under Gaussian noise. Nothing is attacked.

    Attributes:
        threat: L2, or Linf, which is proved through the L2 ball around it.
        sigma: The deviation of the noise.
        votes: The most to cast on an image.
        timeout: The most seconds to spend on an image. Without one, the result repeats exactly.
    """

    threat: ThreatModel
    sigma: float = SIGMA
    _: KW_ONLY
    votes: int = MOST_VOTES
    timeout: float | None = None

    def __post_init__(self) -> None:
        check_provable(self.threat)

    def check(self, examples: Examples, options: Options) -> None:
        Robustness(self.threat, "clean").check(examples, options)
        self._smoothing(examples).check(examples, options)

    def run(self, engine: Engine) -> Result:
        refuse_randomised(engine.model)
        plain = engine.run(Robustness(self.threat, "clean"))  # It refuses logits that are NaN.
        smoothing = self._smoothing(engine.examples)
        smoothed = engine.run(smoothing)
        correct = smoothed.predictions == plain.labels
        unknown = torch.full_like(plain.losses, math.nan)
        result = replace(
            plain,
            clean_top5=smoothed.predictions[:, None],
            predictions=smoothed.predictions,
            correct=correct,
            attacked=correct,
            clean_losses=unknown,
            losses=unknown,
        )
        warnings = checks.of_accuracy(result)
        if smoothing.out_of_reach is not None:
            warnings.append(Caveat("nothing_proved", smoothing.out_of_reach))
        method = ProofMethod(
            method="smoothing",
            timeout=self.timeout,
            sigma=self.sigma,
            alpha=smoothing.alpha,
            votes=int(smoothed.votes.sum()),
        )
        proved_by = dict.fromkeys(smoothed.proved.nonzero().flatten().tolist(), "smoothing")
        return with_proofs(replace(result, warnings=tuple(warnings)), method, proved_by)

    def _smoothing(self, examples: Examples) -> Smoothing:
        radius = l2_radius(self.threat, math.prod(examples.shape[1:]))
        return Smoothing(
            radius=radius, sigma=self.sigma, most_votes=self.votes, timeout=self.timeout
        )
