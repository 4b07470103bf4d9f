"""A training step that is compiled, or captured as a CUDA graph, only after a check.

On the first batch of each shape, the sped-up step must give what the eager step gives. If it does
not, the run goes on without the speed-ups that it chose itself, or fails if the user chose them.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ... import random, tree
from ...errors import InputError, RunError
from ...parallel import World
from ...speed.check import distance, error_summary, is_close, norm
from ...speed.memory import is_out_of_memory
from ...speed.precision import AttackPrecision
from ...training import Batch, Execution, State, Trainer
from ...tree.types import Batches

T = TypeVar("T")


class _SpeedUp(NamedTuple):
    description: str
    off_switch: str


# By the field of `Execution` that turns each on, in the order in which they are dropped.
_SPEED_UPS = {
    "cuda_graph": _SpeedUp("the CUDA graph", "--set execution.cuda_graph=false"),
    "compile": _SpeedUp("compilation", "--no-compile"),
}


class Unstackable(Exception):
    """The members' step does not run under vmap, or does not fit in memory."""


class BuildTrainer(Protocol):
    def __call__(self, execution: Execution, *, donate: bool, stacked: bool) -> Trainer: ...


class _Change(NamedTuple):
    """How steps changed a field of the state, as one vector, and the rounding error of that."""

    values: Tensor
    rounding: float


_Outcome = dict[str, _Change]
"""The loss, and the change to each field of the state."""


class _Reference(NamedTuple):
    """The eager step's outcome, and the same from weights that are a little over rounding away.

    Attacks take signs and Adam divides, so rounding alone can change a step a great deal. The
    second outcome shows how much.
    """

    eager: _Outcome
    nudged: _Outcome


class CheckedStep:
    """`trainer.step`, with as many of the execution's speed-ups as pass their check.

    Args:
        automatic: The speed-ups that the user did not ask for, which may be dropped.
        dropped: Is told the execution that remains, and a warning, when one is dropped.
    """

    def __init__(
        self,
        build: BuildTrainer,
        execution: Execution,
        *,
        automatic: Collection[str],
        world: World,
        stacked: bool,
        dropped: Callable[[Execution, str], None],
    ) -> None:
        self._build, self._automatic, self._world = build, automatic, world
        self._stacked, self._dropped = stacked, dropped
        self._checked_shapes: set[tuple[torch.Size, ...]] = set()
        self.execution = execution
        self.trainer = build(execution, donate=True, stacked=stacked)

    def __call__(self, state: State, batch: Batches) -> tuple[State, dict[str, Tensor]]:
        shapes = tuple(leaf.shape for leaf in tree.leaves(batch))
        if shapes not in self._checked_shapes:
            self._checked_shapes.add(shapes)
            if not _active(self.execution):
                return self._or_unstackable(lambda: self.trainer.step(state, batch))
            self._choose_speed_ups(state, batch)
        return self.trainer.step(state, batch)

    def set_attack_precision(self, name: AttackPrecision) -> None:
        """Later steps attack in this precision. Their speed-ups are checked anew."""
        current = self.execution.attack_precision
        if name != ("same" if current == "auto" else current):
            self.execution = replace(self.execution, attack_precision=name)
            self.trainer.release()
            self.trainer = self.trainer.with_attack_precision(name)
            self._checked_shapes.clear()

    def refresh(self, state: State, batch: Batches) -> State:
        return self._or_unstackable(lambda: self.trainer.refresh(state, batch))

    def close(self) -> None:
        """Free the graphs. The traceback of an error would keep them."""
        self.trainer.release()

    def _or_unstackable(self, eager_work: Callable[[], T]) -> T:
        try:
            return eager_work()
        except Exception as error:
            if self._stacked and not isinstance(error, InputError):
                raise Unstackable(f"{error_summary(error)}.") from error
            raise

    def _choose_speed_ups(self, state: State, batch: Batches) -> None:
        active = _active(self.execution)
        optional = [name for name in active if name in self._automatic]
        self.trainer.release()  # The eager steps need the memory of the last shape's graph.
        reference = self._reference(state, batch)
        faults: list[str] = []
        for left_out in _subsets(optional):
            execution, trainer = _without(self.execution, left_out), self.trainer
            if left_out:
                trainer = self._build(execution, donate=True, stacked=self._stacked)
            fault = self._fault(trainer, state, batch, reference) if _active(execution) else None
            if fault is not None:
                faults.append(fault)
                trainer.release()
                continue
            self.trainer, self.execution = trainer, execution
            if left_out:
                warning = f"Training goes on without {_in_words(left_out)}: {faults[0]}"
                self._dropped(execution, warning)
            return
        asked = [name for name in active if name not in optional]
        remedy = " ".join(_SPEED_UPS[name].off_switch for name in asked)
        raise RunError(f"Cannot train with {_in_words(asked)}: {faults[-1]} Try {remedy}.")

    def _reference(self, state: State, batch: Batches) -> _Reference | None:
        """None if the eager step does not fit in memory. A compiled one may need less."""
        eager = _without(self.execution, _SPEED_UPS)
        trainer = self._build(eager, donate=False, stacked=self._stacked)
        size = _nudge_size(self.execution, self._world.device)

        def nudge(weight: Tensor) -> Tensor:
            return weight + weight * torch.empty_like(weight).uniform_(-size, size)

        def outcomes() -> _Reference:
            with random.forked(random.key(0), self._world.device):
                outcome = _outcome(trainer, state, batch)
                nudged = state._replace(params=tree.map(nudge, state.params))
                return _Reference(outcome, _outcome(trainer, nudged, batch))

        try:
            return self._or_unstackable(outcomes)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _fault(
        self, trainer: Trainer, state: State, batch: Batches, reference: _Reference | None
    ) -> str | None:
        """What is wrong with a trainer's step on any process, or None."""
        try:
            with random.forked(random.key(0), self._world.device):
                outcome = _outcome(trainer, state, batch)
            fault = None if reference is None else _disagreement(outcome, reference)
        except Exception as error:
            fault = f"it failed with {error_summary(error)}."
        return next((each for each in self._world.gather(fault) if each is not None), None)


def _nudge_size(execution: Execution, device: torch.device) -> float:
    """A little more than the relative rounding of bfloat16, of TF32 or of float32."""
    if execution.is_lowered:
        return 2**-7
    return 2**-10 if device.type == "cuda" else 2**-14


def _outcome(trainer: Trainer, state: State, batch: Batches) -> _Outcome:
    """Of two steps, since the first does not use the optimiser's state."""
    new, _ = trainer.step(tree.map(Tensor.clone, state), batch)
    new, metrics = trainer.step(new, batch)
    outcome = {"loss": _Change(_vector(metrics["loss"]), 0.0)}
    state, new = _with_rows_of(batch, state), _with_rows_of(batch, new)
    for name in state._fields:
        before, after = _vector(getattr(state, name)), _vector(getattr(new, name))
        outcome[name] = _Change(after - before, rounding=1e-6 * norm(after))
    return outcome


def _with_rows_of(batch: Batches, state: State) -> State:
    """An objective's memory may be gigabytes, of which a step changes only its examples' rows."""
    rows = (batch if isinstance(batch, Batch) else batch[0]).position
    if rows is None:
        return state
    axis = rows.ndim - 1  # In a stack, the members come first.
    memory = {k: t.index_select(axis, rows.flatten()) for k, t in state.objective.memory.items()}
    return state._replace(objective=state.objective._replace(memory=memory))


def _vector(values: object) -> Tensor:
    floats = [t.flatten().float().cpu() for t in tree.leaves(values) if t.is_floating_point()]
    return torch.cat([*floats, torch.zeros(1)])


def _disagreement(outcome: _Outcome, reference: _Reference) -> str | None:
    eager, nudged = reference
    scale = eager["loss_scale"].values
    if any(not torch.equal(each["loss_scale"].values, scale) for each in (outcome, nudged)):
        return None  # Float16 overflowed in one of them, which so took no step.
    for name, (expected, rounding) in eager.items():
        found, spread = outcome[name].values, distance(nudged[name].values, expected)
        if not (math.isfinite(spread) and expected.isfinite().all()):
            continue  # The eager step diverges too, which the run reports.
        if not is_close(found, expected, 0.01, slack=4 * spread + rounding + 1e-6):
            what = "loss" if name == "loss" else f"change to state.{name}"
            return (
                f"its {what} is {distance(found, expected):.3g} away from the eager step's, "
                f"whose size is {norm(expected):.3g}."
            )
    return None


def _active(execution: Execution) -> list[str]:
    return [name for name in _SPEED_UPS if getattr(execution, name)]


def _subsets(names: list[str]) -> Iterator[tuple[str, ...]]:
    """From the empty one up."""
    for count in range(len(names) + 1):
        yield from itertools.combinations(names, count)


def _without(execution: Execution, names: Collection[str]) -> Execution:
    return replace(execution, **dict.fromkeys(names, False))  # type: ignore[arg-type]


def _in_words(names: Collection[str]) -> str:
    return " and ".join(_SPEED_UPS[name].description for name in names)
