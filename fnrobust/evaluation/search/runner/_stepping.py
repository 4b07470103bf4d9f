"""One move of a search on a batch: a pass through the model, and then the update."""

from collections.abc import Sequence

from torch import Tensor

from .... import tree
from ....rows import row_axes
from ....searches import ModelScore, Move, Reading, State, without_nan
from ...inputs.outputs import Logits
from ._batch import RunBatch, Task
from ._compiling import Compiler


class Stepper:
    """Makes moves against one form of the model.

    Args:
        softenable: The form for moves that soften the gradient. With none, they take it as it is.
    """

    def __init__(self, model: Logits, softenable: Logits | None, compiler: Compiler) -> None:
        self.model = model
        self.softenable = softenable
        self.compiler = compiler

    def advance(self, task: Task, batch: RunBatch, moves: Sequence[Move]) -> RunBatch:
        for move in moves:
            reading, gradient_sum = self.look(task, move, batch)
            state = self.update(task, move, batch, reading)
            batch = batch._replace(state=state, gradient_sum=gradient_sum)
        return batch

    def softening(self, move: Move) -> float:
        """The softening that a move gets."""
        return 0.0 if self.softenable is None else move.softening

    def look(self, task: Task, move: Move, batch: RunBatch) -> tuple[Reading, Tensor]:
        """The reading at the state's point, without its labels, and the new sum of gradients."""
        readings = [self._look_once(task, move, batch) for _ in range(task.eot)]
        reading = readings[0] if task.eot == 1 else _mean(readings)
        if reading.grad is None:
            return reading, batch.gradient_sum
        gradient_sum = batch.gradient_sum + reading.grad.sum(row_axes(reading.grad))
        return reading._replace(grad=without_nan(reading.grad).contiguous()), gradient_sum

    def update(self, task: Task, move: Move, batch: RunBatch, reading: Reading) -> State:
        """The state after a reading."""
        reading = reading._replace(y=batch.y, target=batch.target)
        if task.repeats(move) and self._compiles(batch):
            return self.compiler.update(move, batch.state, reading)
        return move.update(batch.state, reading)

    def _look_once(self, task: Task, move: Move, batch: RunBatch) -> Reading:
        z, softening = batch.state.point, self.softening(move)

        def read(model: Logits) -> Reading:
            score = ModelScore(
                model,
                batch.y,
                loss=task.loss,
                target=batch.target,
                goal=task.goal,
                soften=softening > 0,
            )
            if move.look is None:
                found = score.read_raw(z, bool(move.gradient), softening)
            else:
                found = move.look(score, z)
            return Reading(found.loss, found.fooled, found.grad, found.logits)

        if softening and self.softenable is not None:
            return read(self.softenable)
        # A move's own look may repeat the backward pass, which a compiled one does not allow.
        if move.look is None and self._compiles(batch):
            return self.compiler.look(move, read, self.model)
        return read(self.model)

    def _compiles(self, batch: RunBatch) -> bool:
        """A batch of one would be compiled again, as a special size."""
        return self.compiler.enabled and len(batch.y) > 1


def _mean(readings: list[Reading]) -> Reading:
    """The mean over passes of a randomised model. A point fools it if most passes are fooled."""
    mean = tree.map(lambda *each: sum(each) / len(each), *readings)
    if mean.fooled is None:
        return mean
    return mean._replace(fooled=mean.fooled > 0.5)
