"""The section [perturbation]: a change to the weights before their gradient is taken."""

from ... import optim
from ...errors import check_range
from ...parallel import World
from .base import Part, Settings, Timing, section


@section
class Perturbation(Part):
    """Weight perturbation."""

    name: str
    """Which perturbation."""

    @property
    def batches_per_step(self) -> int:
        return 1

    def settings(self, timing: Timing) -> Settings:
        return {}

    def build(self, settings: Settings, world: World) -> optim.Perturbation | None:
        """The perturbation of a step with these settings."""
        raise NotImplementedError


@section
class NoPerturbation(Perturbation):
    """The gradient is taken at the weights as they are."""

    name: str = "none"

    def build(self, settings: Settings, world: World) -> None:
        return None


@section
class _WithSize(Perturbation):
    """Its size is the setting "noise", which is 0 until the delay is over."""

    delay: float = 0.0
    """The fraction of the run before the perturbation begins."""

    def sizes(self) -> tuple[float, float]:
        """The size at the start and at the end."""
        raise NotImplementedError

    def settings(self, timing: Timing) -> Settings:
        check_range("perturbation.delay, a fraction of the run,", self.delay, at_least=0, below=1)
        epochs = min(round(self.delay * timing.epochs), timing.epochs - 1)
        start, end = self.sizes()
        delay = epochs * timing.steps_per_epoch
        return {"noise": optim.noise_schedule(start, end, steps=timing.steps, delay=delay)}


@section
class Rwp(_WithSize):
    """Random noise."""

    name: str = "rwp"
    sigma: float = 0.01
    """The level of random noise."""
    final_sigma: float | None = None
    """The level to which it rises over the run, along half a cosine."""

    def stackable(self) -> tuple[str, ...]:
        return ("sigma", "final_sigma")

    def sizes(self) -> tuple[float, float]:
        return self.sigma, self.sigma if self.final_sigma is None else self.final_sigma

    def damping(self) -> dict[str, float]:
        """The keywords that say how past gradients damp the noise."""
        return {"eta": 0.0}

    def build(self, settings: Settings, world: World) -> optim.Perturbation:
        return optim.arwp(settings["noise"], **self.damping())


@section
class Arwp(Rwp):
    """Random noise that past gradients damp (Li et al. 2024)."""

    name: str = "arwp"
    eta: float = 1.0
    """How much past gradients damp the noise."""
    beta: float = 0.9
    """The decay of their sum."""

    def damping(self) -> dict[str, float]:
        return {"eta": self.eta, "beta": self.beta}


@section
class MixedRwp(Rwp):
    """The gradient under rwp, mixed with the plain one."""

    name: str = "m-rwp"
    mix: float = 0.5
    """The weight of the perturbed gradient."""
    same_batch: bool = False
    """Take both gradients on one batch, and not on two as published."""
    parallel: bool = False
    """Even processes take the clean gradient and odd ones the perturbed."""

    @property
    def batches_per_step(self) -> int:
        return 1 if self.same_batch or self.parallel else 2

    def build(self, settings: Settings, world: World) -> optim.Perturbation:
        return optim.mixed_rwp(
            settings["noise"],
            mix=self.mix,
            same_batch=self.same_batch,
            world=world if self.parallel else None,
            **self.damping(),
        )


@section
class MixedArwp(MixedRwp, Arwp):
    """The gradient under arwp, mixed with the plain one."""

    name: str = "m-arwp"


@section
class Sam(_WithSize):
    """Sharpness-aware minimisation (Foret et al. 2021)."""

    name: str = "sam"
    rho: float = 0.05
    """SAM's radius."""
    adaptive: bool = False
    """Scale SAM's step by the weights. It then wants a rho of about 2."""

    def stackable(self) -> tuple[str, ...]:
        return ("rho",)

    def sizes(self) -> tuple[float, float]:
        return self.rho, self.rho

    def build(self, settings: Settings, world: World) -> optim.Perturbation:
        return optim.sam(settings["noise"], adaptive=self.adaptive)


@section
class Awp(_WithSize):
    """Adversarial weight perturbation (Wu et al. 2020)."""

    name: str = "awp"
    gamma: float = 0.01
    """AWP's radius, relative to each tensor's norm."""

    def stackable(self) -> tuple[str, ...]:
        return ("gamma",)

    def sizes(self) -> tuple[float, float]:
        return self.gamma, self.gamma

    def build(self, settings: Settings, world: World) -> optim.Perturbation:
        return optim.awp(settings["noise"])


PERTURBATIONS = (NoPerturbation, Rwp, Arwp, MixedRwp, MixedArwp, Sam, Awp)
