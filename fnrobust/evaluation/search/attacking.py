"""Taking a group of runs through its attack.

A search goes in chunks of iterations. After each chunk, claims of success are confirmed, and the
runs that remain are repacked into full batches. A plain function runs to its end.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ... import tree
from ...errors import InputError
from ...searches import Iteration, ModelScore, moves_in
from ...torch_internals.tracing import is_plain_eager
from ..engine.votes import QUICK_VOTES
from .finds import Find
from .group import Group
from .runner import Packed, Packer, RunBatch, Runner, Task
from .work import Tally


def attack_group(group: Group, report: Callable[[float], None]) -> None:
    """Make the group's runs. `report` hears the finished share. Every process must call this."""
    context = group.context
    built = []
    # Within `share`, so that a failure to build is raised on every process.
    context.batching.share(lambda: built.append(group.work.attack_of(group.runs[:1])))
    (attack,) = built
    if not isinstance(attack, Task):
        group.together(partial(_call_function, group))
        return
    doubtful = _GroupSearch(group, attack, context.quick, group.my_rows).run(report)
    if any(group.world.gather(len(doubtful))):
        _GroupSearch(group, attack, context.exact, doubtful).run(lambda share: report(1))


class _GroupSearch:
    """Some of this process's rows on their way through a search, on one runner.

    Attributes:
        rows: Those that are still being searched.
        doubtful: Those that stopped at a claim, which the exact runner must settle if it is false.
    """

    def __init__(self, group: Group, task: Task, runner: Runner, rows: Tensor) -> None:
        self.group = group
        self.context = group.context
        self.plan = group.work.plan
        self.length = len(task.search.iterations)
        self.runner = runner
        self.rows = rows
        self.doubtful = rows[:0]
        padded = runner.capture and task.shared
        size = self.context.batching.size
        self.packer = Packer(partial(_start, group), partial(_task_of, group), size, padded=padded)

    def run(self, report: Callable[[float], None]) -> Tensor:
        """Search to the end. Returns the rows whose claim was not confirmed."""
        group = self.group
        for start, stop in _chunks(self.length):
            passes_before = float(group.tally[Tally.FORWARD])
            group.together(partial(self._advance, start, stop))
            self.rows = group.pending(self.rows[~torch.isin(self.rows, self.doubtful)])
            report(stop / self.length)
            if group.tally[Tally.FORWARD] == passes_before:  # No process has a run left.
                break
        measures = group.work.measured is not None
        if measures or self.plan.own is not None or self.context.verdicts.randomised:
            group.together(self._conclude)
        if measures:
            for rows, values in group.world.gather((self.rows, group.measured[self.rows])):
                group.measured[rows] = values
        return group.pending(self.doubtful.sort().values)

    def _advance(self, start: int, stop: int, tally: Tensor) -> list[Find]:
        """Take every batch through one chunk, and confirm the claims that it ends with."""
        finds: list[Find] = []
        batches = self.packer.pack(self.rows)
        for i, (rows, batch, task) in enumerate(batches):
            chunk = task.search.iterations[start:stop]
            batch = self.runner.advance(task, batch, chunk, self.context.batching.size)
            batches[i] = Packed(rows, batch, task)
            _count_passes(tally, chunk, len(rows) * task.eot)

            # Both flags come to the host at once, since each transfer waits for the device.
            flags = torch.stack([batch.state.fooled, ~batch.gradient_sum.isfinite()])
            claimed, not_finite = flags.cpu()[:, : len(rows)]
            tally[Tally.NOT_FINITE] += not_finite.sum()
            places = claimed.nonzero().flatten()
            if len(places):
                points = batch.state.best[places.to(self.group.world.device)]
                finds += self.group.confirm(rows[places], points, tally, votes=QUICK_VOTES)
                if self.runner is not self.context.exact:
                    self.doubtful = torch.cat([self.doubtful, rows[places]])
        return finds

    def _conclude(self, tally: Tensor) -> list[Find]:
        """Measure and confirm the results of the runs that went to their end."""
        group, context = self.group, self.context
        finds: list[Find] = []
        for rows, batch, _ in self.packer.pack(self.rows):
            inputs, best = group.inputs(rows), batch.state.best[: len(rows)]
            moved = _differs(best, inputs.x)
            tally[Tally.MOVED] += int(moved.sum())
            if self.plan.minimal:
                found, unconfirmed = group.confirm_nearest(rows[moved.cpu()], best[moved], tally)
                finds += found
                self.doubtful = torch.cat([self.doubtful, unconfirmed])
            elif group.work.measured is not None and self.plan.kind.family == "boundary":
                distance = group.work.threat_of(group.runs[rows]).relative_size(best - inputs.x)
                group.measured[rows] = torch.where(moved, distance, torch.inf).float().cpu()
            elif group.work.measured is not None:
                logits = context.outputs.as_logits(context.verdicts.logits(best))
                margins = context.goal.margin_toward(logits, inputs.y, inputs.target)
                group.measured[rows] = margins.float().cpu()
            if context.verdicts.randomised:
                # Noise chose the best point, so a gradient attack offers its last instead.
                climbed = self.plan.kind.family == "gradient"
                offered = batch.state.point[: len(rows)] if climbed else best
                finds += group.confirm(rows, offered, tally)
        return finds


def _task_of(group: Group, rows: Tensor) -> Task:
    task = group.work.attack_of(group.runs[rows])
    assert isinstance(task, Task)
    return task


def _start(group: Group, rows: Tensor) -> RunBatch:
    x, y, target, key = group.inputs(rows)
    state = _task_of(group, rows).search.start(x, key)
    for leaf in tree.leaves(state):
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != x.shape[:1]:
            raise InputError(
                f"The state of {group.work.plan.name} must hold only tensors with a row for each "
                f"image, but holds {getattr(leaf, 'shape', leaf)!r}."
            )
    return RunBatch(y, target, state, gradient_sum=x.new_zeros(len(x)))


def _chunks(iterations: int) -> Iterator[tuple[int, int]]:
    """Short at first, when most examples fall, and then a fixed share of the search."""
    longest = max(iterations // 10, 4)
    start = 0
    while start < iterations:
        length = min(max(start, 2), longest)
        stop = min(start + length, iterations)
        yield start, stop
        start = stop


def _count_passes(tally: Tensor, chunk: Sequence[Iteration], copies: int) -> None:
    moves = moves_in(chunk)
    tally[Tally.FORWARD] += copies * len(moves)
    tally[Tally.BACKWARD] += copies * sum(move.gradient for move in moves)


def _differs(z: Tensor, x: Tensor) -> Tensor:
    return (z != x).flatten(1).any(1)


def _call_function(group: Group, tally: Tensor) -> list[Find]:
    """Run an attack that is a plain function, and so cannot be stopped part of the way."""
    context, plan = group.context, group.work.plan
    gradient_sum = torch.zeros((), device=group.world.device)

    def note(grad: Tensor | None) -> None:
        if grad is not None:
            gradient_sum.add_(grad.detach().sum())

    def counted_model(z: Tensor) -> Tensor:
        if z.requires_grad and torch.is_grad_enabled():
            if context.refusal:
                raise InputError(context.refusal)
            tally[Tally.BACKWARD] += len(z)
            if is_plain_eager():
                z = z.view_as(z)  # So that the hook sees only this pass's gradient.
                z.register_hook(note)
        tally[Tally.FORWARD] += len(z)
        return context.exact.model(z)

    finds: list[Find] = []
    for rows in context.batching.split(group.my_rows):
        x, y, target, key = group.inputs(rows)
        score = ModelScore(
            counted_model,
            y,
            loss=plan.loss_for(context.goal),
            target=target,
            goal=context.goal,
            soften=context.exact.softenable is not None,
        )
        attack = group.work.attack_of(group.runs[rows])
        assert not isinstance(attack, Task)
        with torch.enable_grad():
            z = attack(score, x.clone(), key)
        if not isinstance(z, Tensor) or z.shape != x.shape:
            raise InputError(f"{plan.name} must return images shaped like those it gets.")
        z = z.detach().to(x)
        tally[Tally.MOVED] += int(_differs(z, x).sum())
        finds += group.confirm(rows, z, tally)
    tally[Tally.NOT_FINITE] += int(~gradient_sum.isfinite())
    return finds
