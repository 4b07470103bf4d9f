"""A safe first step: a compiled or captured step is used only once it has matched the eager one."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import random, tree
from ..errors import InputError, RunError
from ..training import Batch, Execution, State, Trainer
from ..training.stages import Batches
from ..tree.memory import is_out_of_memory
from ._plan import Plan

T = TypeVar("T")

SPEED_UPS = {
    "cuda_graph": ("the CUDA graph", "--set execution.cuda_graph=false"),
    "compile": ("compilation", "--no-compile"),
}
"""What each is called and how it is turned off, in the order in which they are dropped."""

Outcome = dict[str, tuple[Tensor, float]]
"""The loss, and how each field of the state changed: one vector, and the rounding that it has."""


class Unstackable(Exception):
    """The members' step does not run under vmap, or does not fit in memory."""


class CheckedStep:
    """A plan's step, whose speed-ups are tried on the first batch of each shape.

    Args:
        dropped: Is told the execution that remains, and a warning, when a speed-up is dropped.
    """

    def __init__(
        self, plan: Plan, stacked: bool, dropped: Callable[[Execution, str], None]
    ) -> None:
        self._plan, self._stacked, self._dropped = plan, stacked, dropped
        self.execution = plan.experiment.execution
        self.trainer = plan.trainer(self.execution, donate=True, stacked=stacked)
        self._shapes: set[tuple[torch.Size, ...]] = set()

    def __call__(self, state: State, batch: Batches) -> tuple[State, dict[str, Tensor]]:
        shape = tuple(leaf.shape for leaf in tree.leaves(batch))
        if shape in self._shapes:
            return self.trainer.step(state, batch)
        self._shapes.add(shape)
        if self.execution.compile or self.execution.cuda_graph:
            self._choose(state, batch)
            return self.trainer.step(state, batch)
        return self._eagerly(self.trainer.step, state, batch)

    def refresh(self, state: State, batch: Batches) -> State:
        return self._eagerly(self.trainer.refresh, state, batch)

    def _eagerly(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return function(*arguments)
        except Exception as error:
            if self._stacked and not isinstance(error, InputError):
                raise Unstackable(_first_line(error)) from error
            raise

    def _choose(self, state: State, batch: Batches) -> None:
        """Keep as many speed-ups as work. Those that the user asked for must."""
        active = [name for name in SPEED_UPS if getattr(self.execution, name)]
        optional = [name for name in active if name in self._plan.experiment.automatic]
        references, fault = self._references(state, batch), None
        for count in range(len(optional) + 1):
            for names in itertools.combinations(optional, count):
                execution = _without(self.execution, names)
                trainer = self.trainer if not names else self._trainer(execution, donate=True)
                plain = count == len(active)
                if not plain and (found := self._fault(trainer, state, batch, references)):
                    fault = fault or found
                    continue
                self.trainer, self.execution = trainer, execution
                if names:
                    self._dropped(execution, f"Training goes on without {_called(names)}: {fault}")
                return
        asked = [name for name in active if name not in optional]
        remedy = " ".join(SPEED_UPS[name][1] for name in asked)
        raise RunError(f"Cannot train with {_called(asked)}: {found} Try {remedy}.")

    def _trainer(self, execution: Execution, *, donate: bool) -> Trainer:
        return self._plan.trainer(execution, donate=donate, stacked=self._stacked)

    def _references(self, state: State, batch: Batches) -> tuple[Outcome, Outcome] | None:
        """The eager step, and the same from weights that are a little more than rounding away.

        Attacks take signs and Adam divides, so rounding alone can change a step a great deal. The
        second outcome shows how much.
        """
        step = self._trainer(_without(self.execution, SPEED_UPS), donate=False).step
        exact = self.execution.precision == "float32" and self.execution.attack_precision == "same"
        size = 2**-7 if not exact else 2**-10 if state.key.is_cuda else 2**-14

        def nudged(weight: Tensor) -> Tensor:
            return weight + weight * torch.empty_like(weight).uniform_(-size, size)

        def outcomes() -> tuple[Outcome, Outcome]:
            with random.forked(random.key(0), device):
                first = _outcome(step, state, batch)
                near = state._replace(params=tree.map(nudged, state.params))
                return first, _outcome(step, near, batch)

        device = self._plan.world.device
        try:
            return self._eagerly(outcomes)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return None  # A compiled step may need less memory.

    def _fault(
        self,
        trainer: Trainer,
        state: State,
        batch: Batches,
        references: tuple[Outcome, Outcome] | None,
    ) -> str | None:
        """What is wrong with a trainer's step on any process, or None."""
        try:
            with random.forked(random.key(0), self._plan.world.device):
                outcome = _outcome(trainer.step, state, batch)
            fault = references and _disagreement(outcome, *references)
        except Exception as error:
            fault = f"it failed with {_first_line(error)}"
        return next(filter(None, self._plan.world.gather(fault)), None)


def _outcome(step: Callable[..., tuple[State, dict]], state: State, batch: Batches) -> Outcome:
    """Two steps, since the first does not use the optimiser's state."""
    new, metrics = step(step(tree.map(Tensor.clone, state), batch)[0], batch)
    outcome = {"loss": (metrics["loss"].flatten().float().cpu(), 0.0)}
    state, new = _with_rows_of(batch, state), _with_rows_of(batch, new)
    for name in state._fields:
        before, after = (_vector(getattr(each, name)) for each in (state, new))
        outcome[name] = after - before, 1e-6 * float(after.norm())
    return outcome


def _with_rows_of(batch: Batches, state: Any) -> State:
    """An objective's memory may be gigabytes, of which a step changes only its examples' rows."""
    rows = (batch if isinstance(batch, Batch) else batch[0]).position
    if state.objective is None or rows is None:
        return state
    axis, rows = rows.ndim - 1, rows.flatten()
    memory = {name: t.index_select(axis, rows) for name, t in state.objective.memory.items()}
    return state._replace(objective=state.objective._replace(memory=memory))


def _vector(values: object) -> Tensor:
    floats = [t.flatten().float().cpu() for t in tree.leaves(values) if t.is_floating_point()]
    return torch.cat([*floats, torch.zeros(1)])


def _disagreement(outcome: Outcome, eager: Outcome, near: Outcome) -> str | None:
    if any(
        not torch.equal(each["loss_scale"][0], eager["loss_scale"][0]) for each in (outcome, near)
    ):
        return None  # Float16 overflowed in one of them, which so took no step.
    for name, (wanted, rounding) in eager.items():
        gap, spread = (float((each[name][0] - wanted).norm()) for each in (outcome, near))
        size = float(wanted.norm())
        allowed = 4 * spread + 0.01 * size + rounding + 1e-6
        if allowed < torch.inf and not gap <= allowed:
            what = "loss" if name == "loss" else f"change to state.{name}"
            return f"its {what} is {gap:.3g} away from the eager step's, whose size is {size:.3g}."
    return None


def _without(execution: Execution, names: Collection[str]) -> Execution:
    return replace(execution, **dict.fromkeys(names, False))  # type: ignore[arg-type]


def _called(names: Collection[str]) -> str:
    return " and ".join(SPEED_UPS[name][0] for name in names)


def _first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300].rstrip('.')}."
