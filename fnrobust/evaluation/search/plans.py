"""A stage with its attack built and its defaults filled in."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ...attacks import softens
from ...attacks.budget import Budget
from ...attacks.builtin import BuiltinAttack, with_threat
from ...attacks.shrinking import shrinking, to_its_end
from ...attacks.table import AttackKind
from ...errors import InputError
from ...goals import MISCLASSIFICATION, Goal, Loss
from ...plugins import call_factory, is_factory
from ...searches import Attack, Search, completed
from ...threats import ThreatModel
from ...words import counted, plural
from .stages import Stage, kind_of

_PASSES_OF_A_STEP = {"random": 1, "boundary": 3}  # Any other family takes 2.


class Plan(NamedTuple):
    """A stage with nothing left unset.

    Attributes:
        stream: Tells its random draws from those of other stages.
        own: From a threat model to the user's attack or search. None for a named attack.
        follows: Whether the attack keeps to whichever threat model it is given.
        packaged: The user built it with a function of this package, such as `attacks.pgd`.
        shrinks: Whenever the attack fools the model, it goes on at a smaller radius.
        keyed_by_image: Its draws depend on an example's pixels, and not on its place in the data.
    """

    name: str
    kind: AttackKind
    loss: str | Loss
    steps: int
    restarts: int
    targets: int
    stream: str
    eot: int = 1
    large_radii: bool = False
    own: Callable[[ThreatModel], Attack] | None = None
    follows: bool = True
    packaged: bool = False
    shrinks: bool = False
    keyed_by_image: bool = False

    @property
    def minimal(self) -> bool:
        """Whether it seeks the nearest point that fools, at any radius, and so runs to its end."""
        return self.shrinks or self.kind.minimal

    @property
    def softens(self) -> bool:
        return self.kind.softens

    @property
    def attempts(self) -> int:
        """Its runs on one example."""
        return max(self.targets, 1) * self.restarts

    @property
    def passes(self) -> int:
        """Roughly the forward and backward passes that one robust example costs."""
        return _PASSES_OF_A_STEP.get(self.kind.family, 2) * self.steps * self.attempts * self.eot

    @property
    def step_word(self) -> str:
        return "query" if self.kind.family == "random" else "step"

    @property
    def budget(self) -> str:
        """Its settings in words, such as "100 steps, 9 targets"."""
        parts = []
        if self.steps:
            parts.append(f"{self.steps} {plural(self.steps, self.step_word)}")
        if self.kind.detail:
            parts.append(self.kind.detail)
        if self.targets:
            parts.append(counted(self.targets, "target"))
        if self.restarts > 1:
            parts.append(f"{self.restarts} restarts")
        if self.eot > 1:
            parts.append(f"{self.eot} EOT passes")
        if self.large_radii:
            parts.append("large-radius schedule")
        if self.own or self.loss != self.kind.loss:
            parts.append(f"{self.loss} loss" if isinstance(self.loss, str) else "its own loss")
        return ", ".join(parts)

    def loss_for(self, goal: Goal) -> Loss:
        return goal.loss(self.loss) if isinstance(self.loss, str) else self.loss

    def attack(
        self,
        threat: ThreatModel,
        like: Tensor,
        boundaries: int,
        restart: bool,
        goal: Goal = MISCLASSIFICATION,
    ) -> Attack:
        """The user's function, or else a search that keeps its best point. See `Budget`."""
        if self.own is not None:
            attack = self.own(threat)
        else:
            assert self.kind.search is not None
            budget = Budget(
                like=like,
                steps=self.steps,
                boundaries=boundaries,
                targeted=self.targets > 0,
                restart=restart,
                large_radii=self.large_radii,
                goal=goal,
            )
            attack = self.kind.search(threat, budget)
        if not isinstance(attack, Search):
            return attack
        search = completed(attack)
        if not self.shrinks:
            return search
        return to_its_end(search) if threat.chooses_positions else shrinking(search)

    def fitted(self, goal: Goal, classes: int, targets: int) -> "Plan":
        """The plan with at most this many targets, and the margin for a loss the goal lacks."""
        plan = self._replace(targets=min(self.targets, targets))
        if not isinstance(plan.loss, str):
            if self.targets and not targets:
                raise InputError(
                    f"The loss of {self.name} needs a target, but the goal {goal.name} has none."
                )
            return plan
        if goal.has_loss(plan.loss, classes, targeted=plan.targets > 0):
            return plan
        return plan._replace(loss="margin")


def plan_of(stage: Stage, threat: ThreatModel) -> Plan:
    """Build a stage's attack, and fill in its defaults."""
    if isinstance(stage.attack, str) and is_factory(stage.attack):
        build = partial(call_factory, stage.attack)
        stage = replace(stage, attack=None, name=stage.name or stage.attack, build=build)
    built = _built(stage, threat)
    if built.large_radii and not threat.sparse:
        raise InputError(f"large_radii is a schedule for l1, but the norm is {threat.norm}.")

    attack: Any = built.attack
    kind = kind_of(attack)
    if isinstance(attack, str):
        name = attack.lower()
    else:
        name = getattr(attack, "__name__", type(attack).__name__)
    steps, loss = built.steps or kind.steps, built.loss or kind.loss
    if isinstance(attack, Search):
        steps, loss = len(attack.iterations), built.loss or attack.loss or kind.loss
    plan = Plan(
        name=built.name or name,
        kind=kind,
        loss=loss.lower() if isinstance(loss, str) else loss,
        steps=steps,
        restarts=built.restarts or kind.restarts,
        targets=kind.targets if built.targets is None else built.targets,
        stream=name,
        eot=built.eot,
        large_radii=built.large_radii,
    )
    return plan if isinstance(attack, str) else _with_own_attack(plan, stage, attack, threat)


def _with_own_attack(plan: Plan, stage: Stage, attack: Attack, threat: ThreatModel) -> Plan:
    """The plan of an attack that the user gave, or that `stage` built, for `threat`."""
    follows = stage.build is not None or with_threat(attack, threat, threat) is not None

    def own(other: ThreatModel) -> Any:
        if other is threat or not follows:
            return attack
        if stage.build is not None:
            return _built(stage, other).attack
        return with_threat(attack, threat, other)

    packaged = isinstance(attack, BuiltinAttack)
    return plan._replace(
        kind=plan.kind._replace(softens=softens(attack)),
        own=own,
        follows=follows,
        packaged=packaged,
        # Stored evaluations key the draws of every attack of this package by one name.
        stream="attack" if packaged else plan.stream,
    )


def _built(stage: Stage, threat: ThreatModel) -> Stage:
    """The stage with its attack in place of `build`. Its settings win over a built stage's."""
    if stage.build is None:
        return stage
    made = stage.build(threat)
    if not (isinstance(made, Stage) or callable(made)):
        raise InputError(
            f"{stage.name or 'build'} must return an attack, a Search or a Stage, but returned "
            f"{type(made).__name__}."
        )
    inner = made if isinstance(made, Stage) else Stage(made)
    settings = {
        field.name: getattr(stage, field.name)
        for field in fields(Stage)
        if field.name != "build" and getattr(stage, field.name) != field.default
    }
    return _built(replace(inner, **settings), threat)
