"""The objective that trains for proofs."""

from torch import nn

from ... import attacks, random, training
from ...errors import check_range
from .base import Settings, Timing, section
from .conditions import ATTACKED, is_set
from .objective_base import MakeObjective, Objective, ObjectiveContext


@section
class Ibp(Objective):
    """For proofs: the loss of interval bounds, mixed with the adversarial loss (De Palma et al.
    2024). By default its attack is fgsm. With none, it is the loss of the bounds alone."""

    needs_hard_labels = True
    uses_bounds = True
    implies = {"attack.name": "fgsm"}

    name: str = "ibp"
    alpha: float = 0.5
    """The share of the bounds' loss. With less, proofs need more branching."""
    eps_ratio: float = 1.0
    """The radius of training, as a multiple of `threat.eps`, which is the one that is reported."""
    attack_ratio: float = 1.0
    """The attack's radius, as a multiple of that of training. Its step is scaled with it."""
    ramp: float = 0.5
    """The fraction of the run over which the radius rises from nearly 0."""
    warmup_penalty: float = 0.0
    """The first weight of the penalties that keep intervals narrow and ReLUs balanced. It falls to
    0 along the ramp."""
    l1: float = 0.0
    """The weight of the L1 norm of the kernels and matrices."""

    acts_when = {
        "alpha": [ATTACKED],
        "attack_ratio": [ATTACKED],
        "warmup_penalty": [is_set("objective.ramp")],
    }

    def stackable(self) -> tuple[str, ...]:
        return ("alpha", "eps_ratio", "attack_ratio", "ramp", "warmup_penalty", "l1")

    def initialize(self, module: nn.Module, seed: int) -> None:
        training.ibp_initialize(module, random.key(seed, "cpu"))

    def settings(self, timing: Timing) -> Settings:
        check_range("objective.alpha", self.alpha, at_least=0, at_most=1)
        check_range("objective.ramp, a fraction of the run,", self.ramp, at_least=0, at_most=1)
        for name in ("eps_ratio", "attack_ratio"):
            check_range(f"objective.{name}", getattr(self, name), above=0, at_most=10)
        for name in ("warmup_penalty", "l1"):
            check_range(f"objective.{name}", getattr(self, name), at_least=0)

        def share(step: int) -> float:
            return training.ibp_ramp((step + 1) / max(self.ramp * timing.steps, 1))

        settings: Settings = {
            "alpha": self.alpha,
            "eps_ratio": lambda step: self.eps_ratio * share(step),
            "attack_ratio": self.attack_ratio,
        }
        # A penalty that is left out costs no time.
        if self.warmup_penalty:
            settings["warmup_penalty"] = lambda step: self.warmup_penalty * (1 - share(step))
        if self.l1:
            settings["l1"] = self.l1
        return settings

    def attack_settings(self, settings: Settings) -> Settings:
        return _scaled(settings, settings["eps_ratio"] * settings["attack_ratio"])

    def build(self, context: ObjectiveContext) -> MakeObjective:
        graph = context.graph
        assert graph is not None

        def make(attack: attacks.Attack, settings: Settings) -> training.Objective:
            return training.ibp(
                graph,
                context.threat(_scaled(settings, settings["eps_ratio"])),
                attack if context.attacked else None,
                alpha=settings["alpha"],
                l1=settings.get("l1"),
                warmup_penalty=settings.get("warmup_penalty"),
            )

        return make


def _scaled(settings: Settings, ratio: float) -> Settings:
    """The settings, with the radius and the attack's step multiplied."""
    lengths = ("eps", "step_size")
    return settings | {name: settings[name] * ratio for name in lengths if name in settings}
