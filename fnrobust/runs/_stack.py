"""Taking steps, for one run or for several that share a graph."""

import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

import torch
from torch import Tensor

from .. import random, tree
from .._errors import InputError, RunError
from ..parallel import World
from ..training import State, make_trainer
from ..training._stages import Batches
from ._console import Console
from ._member import STEPS, Member
from ._signals import Interrupted, Request

_CUDA_CHECK_STEPS = 25  # Looking at the loss waits for the device.
_STEP_STREAM = -2


class Diverged(RunError):
    """The loss or the weights of `members` are no longer finite. The others have been saved."""

    def __init__(self, members: list[Member], step: int) -> None:
        super().__init__(
            f"The loss or the weights became non-finite by step {step}. The last good state is "
            f"kept in {members[0].out}. Try a lower rate, or gradient clipping."
        )
        self.members = members


class Stack:
    """Members that stand at the same step, and differ only in values."""

    def __init__(
        self, members: Sequence[Member], world: World, request: Request, console: Console
    ) -> None:
        self.members, self.world, self.request, self.console = members, world, request, console
        self.lead, self.stacked = members[0], len(members) > 1
        execution = self.lead.experiment.execution
        self.trainer = make_trainer(
            self.lead.model,
            self.lead.method,
            execution,
            world=world,
            donate=True,
            stacked=self.stacked,
        )
        self._cold = execution.compile

    def train(self) -> None:
        """Train to the end, or raise `Interrupted` or `Diverged`."""
        lead = self.lead
        total, batch = (
            lead.experiment.epochs * lead.steps_per_epoch,
            lead.experiment.loader.batch_size,
        )
        with self.console.bar(total, lead.history.step, batch * len(self.members)):
            while not lead.finished:
                start = len(lead.history.rows) * lead.steps_per_epoch
                self._stop_if(False)
                if lead.history.step == start:
                    self._stop_if(not all(m.begin_epoch(self._stopping) for m in self.members))
                self._steps(start + lead.steps_per_epoch)
                self._stop_if(not all(m.end_epoch(self._stopping) for m in self.members), save=True)

    def _stopping(self) -> bool:
        return bool(self.request.signal)

    def _stop_if(self, interrupted: bool, *, save: bool = False) -> None:
        number = max(self.world.gather(self.request.signal))
        if not (interrupted or number) or (self.lead.finished and not interrupted):
            return
        for member in self.members if save else ():
            member.save()
        raise Interrupted(
            f"Stopped at step {self.lead.history.step}. The state is saved: repeat the command "
            f"with --resume --out {self.lead.out}.",
            number,
        )

    def _steps(self, stop: int) -> None:
        """Step up to `stop`, saving now and then, and when asked to stop."""
        members, lead, world = self.members, self.lead, self.world
        start, minutes = lead.history.step, lead.experiment.output.save_minutes
        state = tree.stack([m.state for m in members]) if self.stacked else lead.state
        period = lead.parts.preconditioner.period if lead.parts.preconditioner else None
        stream = random.fold(
            random.fold(random.key(lead.experiment.seed), _STEP_STREAM), world.rank
        )
        seeds = random.fold(stream, torch.arange(start, stop))
        tally = _Tally(members, skips=state.loss_scale is not None)
        settings: dict[str, list[float]] = {}
        saved_at = time.monotonic()
        with closing(self._batches(start, stop, tally)) as batches:
            for step, batch in enumerate(batches, start):
                state, settings = self._scheduled(state, settings, step)
                if self._cold:
                    lead.say("Compiling the step. The first time takes a minute or more.")
                    self._cold = False
                with random.forked(seeds[step - start], world.device):
                    if period and step % period == 0:
                        state = self.trainer.refresh(state, batch)
                    state, metrics = self.trainer.step(state, batch)
                tally.add(metrics)
                self.console.advance()
                last, urgent = step + 1 == stop, world.size == 1 and self._stopping()
                if (
                    world.device.type == "cuda"
                    and (step + 1) % _CUDA_CHECK_STEPS
                    and not (last or urgent)
                ):
                    continue
                due = time.monotonic() - saved_at >= minutes * 60
                stopping, due = self._agree(due)
                if last or stopping or due or not tally.is_finite(state):
                    self._settle(state, tally, step + 1)
                    if stopping:
                        self._stop_if(True, save=True)
                    for member in members if due and not last else ():
                        member.save()
                    saved_at = time.monotonic()

    def _batches(self, start: int, stop: int, tally: "_Tally") -> Generator[Batches, None, None]:
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(m.batches(start, stop))) for m in self.members]  # type: ignore[type-var]
            for _ in range(start, stop):
                began = time.perf_counter()
                batches = [next(stream) for stream in streams]
                tally.waiting += time.perf_counter() - began
                yield tree.stack(batches) if self.stacked else batches[0]

    def _scheduled(
        self, state: State, before: dict[str, list[float]], step: int
    ) -> tuple[State, dict[str, list[float]]]:
        each = [member.settings(step) for member in self.members]
        now = {name: [settings[name] for settings in each] for name in each[0]}
        changed = {k: v if self.stacked else v[0] for k, v in now.items() if before.get(k) != v}
        return state.with_settings(**changed), now

    def _agree(self, due: bool) -> tuple[bool, bool]:
        """Whether any process is to stop, and whether any is due to save."""
        failure = None
        try:
            for member in self.members:
                if member.folder is not None:
                    member.folder.poll()
        except (InputError, RunError) as error:
            failure = error
        flags = [self._stopping(), due, failure is not None]
        stopping, due, failed = self.world.sum(torch.tensor(flags, dtype=torch.int32)).tolist()
        if failed:
            raise next(error for error in self.world.gather(failure) if error)
        return bool(stopping), bool(due)

    def _settle(self, state: State, tally: "_Tally", step: int) -> None:
        """Hand each member its state and sums, unless they are not finite."""
        states = tree.unstack(state) if self.stacked else [state]
        clock, failed = tally.lap(), []
        for member, own, sums in zip(self.members, states, tally.sums(), strict=True):
            scale = 1.0 if own.loss_scale is None else float(own.loss_scale.value)
            if not (sums and scale >= 1 and tree.all_finite((own.params, own.buffers))):
                failed.append(member)
                continue
            member.state, member.history.step, member.history.sums = own, step, sums
            for name, seconds in clock.items():
                member.history.clock[name] += seconds
        if failed:
            for member in self.members:
                if member not in failed:
                    member.save()
            raise Diverged(failed, step)


class _Tally:
    """An epoch's metrics, summed on the device, and its time.

    Args:
        skips: Leave out steps whose metrics are not finite, as float16 skips them.
    """

    def __init__(self, members: Sequence[Member], *, skips: bool) -> None:
        self._earlier, self._skips = [member.history.sums for member in members], skips
        self._names: list[str] = []
        self._totals: Tensor | None = None
        self.waiting, self._since = 0.0, time.perf_counter()

    def add(self, metrics: dict[str, Tensor]) -> None:
        if self._totals is None:
            self._names = [*metrics, STEPS]
            earlier = [[sums.get(name, 0.0) for sums in self._earlier] for name in self._names]
            self._one = torch.ones_like(metrics["loss"])
            self._totals = torch.tensor(earlier, dtype=torch.float64, device=self._one.device)
        values = torch.stack([*metrics.values(), self._one]).view(self._totals.shape)
        self._totals += torch.where(values.isfinite().all(0), values, 0) if self._skips else values

    def is_finite(self, state: State) -> bool:
        assert self._totals is not None
        if state.loss_scale is not None:
            return bool(state.loss_scale.value >= 1)
        return bool(self._totals[self._names.index("loss")].isfinite().all())

    def sums(self) -> list[dict[str, float] | None]:
        """Each member's sums, or None where the loss is not finite."""
        assert self._totals is not None
        each = [dict(zip(self._names, column, strict=True)) for column in self._totals.T.tolist()]
        return [sums if abs(sums["loss"]) < float("inf") else None for sums in each]

    def lap(self) -> dict[str, float]:
        """The seconds since the last lap, once the device has caught up."""
        self.sums()
        now = time.perf_counter()
        clock = {"training": now - self._since, "waiting": self.waiting}
        self.waiting, self._since = 0.0, now
        return clock
