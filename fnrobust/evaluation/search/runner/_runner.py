"""Carrying a batch through iterations of a search, in the quickest way that works.

The ways are single steps (`_stepping`), which may be compiled (`_compiling`), CUDA graphs of those
steps (`_replay`), and for a random search on a CPU several steps in one pass (`_lookahead`).
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from ....errors import RunError
from ....searches import Iteration, Move, moves_in
from ....speed.check import error_summary
from ....speed.graphs import Graphs
from ....speed.memory import is_out_of_memory
from ...inputs.outputs import Logits
from ._batch import RunBatch, Task
from ._compiling import Compiler
from ._lookahead import advance_looking_ahead
from ._replay import Replayer
from ._stepping import Stepper

log = logging.getLogger("fnrobust")


class Runner:
    """Advances batches against one form of the model.

    Args:
        kind: Describes the model's structure. Runners of one kind share compiled code.
        required: The user asked for compilation, so its failure is an error.
        repeatable: The model gives the same result twice, so results can be compared.
        capture: Replay CUDA graphs. Batches should then come in few sizes.
        context: Holds while the model runs, or while its kernels are recorded.
        softenable: The form for moves that soften the gradient. With none, they take it as it is.
        looks_ahead: Fill a small batch with the points that a greedy search may come to next.
    """

    def __init__(
        self,
        model: Logits,
        *,
        compile: bool = False,
        kind: str = "",
        required: bool = False,
        repeatable: bool = True,
        capture: bool = False,
        context: Callable[[], AbstractContextManager[None]] = nullcontext,
        softenable: Logits | None = None,
        looks_ahead: bool = False,
    ) -> None:
        self.model = model
        self.softenable = softenable
        self.capture = capture
        self._context = context
        self._looks_ahead = looks_ahead
        self._graphs = graphs = Graphs()
        self._compiler = Compiler(
            enabled=compile,
            kind=kind,
            required=required,
            repeatable=repeatable,
            capturing=lambda: graphs.capturing,
        )
        self._stepper = Stepper(model, softenable, self._compiler)
        self._replayer = Replayer(self._stepper, graphs)
        self._task: Task | None = None

    def release(self) -> None:
        """Let go of the graphs and their memory."""
        self._task = None
        self._graphs.release()
        self._replayer = Replayer(self._stepper, self._graphs)
        self._compiler.check_again()

    def advance(
        self, task: Task, batch: RunBatch, iterations: Sequence[Iteration], room: int
    ) -> RunBatch:
        """The batch after some iterations, which may use `room` rows. The given one is kept."""
        if task.shared and task is not self._task:
            self.release()
            self._task = task
        moves = moves_in(iterations)
        with self._context(), torch.cuda.device_of(batch.y):
            if task.shared and self.capture:
                return self._replay(task, batch, moves)
            # Guesses add rows, which a threat model with a value for each row would not fit.
            if task.shared and self._looks_ahead and 2 * len(batch.y) <= room:
                return advance_looking_ahead(self._stepper, task, batch, moves, room)
            return self._stepper.advance(task, batch, moves)

    def _replay(self, task: Task, batch: RunBatch, moves: list[Move]) -> RunBatch:
        """Advance by CUDA graphs. If they fail, they are dropped with a warning."""
        try:
            return self._replayer.advance(task, batch, moves)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, RunError):
                raise
            problem = error_summary(error)
        self.capture = False
        self.release()
        batch = self._stepper.advance(task, batch, moves)  # A fault of the model's shows here.
        log.warning("CUDA graphs failed (%s), so the attacks run without them.", problem)
        return batch
