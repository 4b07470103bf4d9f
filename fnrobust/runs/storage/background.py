"""Doing a run's writing in a thread, while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """Runs tasks one at a time, in order. `poll` and `wait` raise the error of one that failed.

    Its thread ends whenever there is nothing to do, because an idle one would slow the steps on a
    CPU: a thread that has copied a large tensor keeps a team of OpenMP threads, and while libgomp
    has more threads than processors, the step's own sleep after each operation and do not spin.
    """

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._tasks: list[Future[None]] = []

    def submit(self, task: Callable[[], None]) -> None:
        if self._executor is None:
            self._executor = ThreadPoolExecutor(1, thread_name_prefix="fnrobust-save")
        self._tasks.append(self._executor.submit(task))

    def poll(self) -> None:
        """Collect the tasks that are done."""
        while self._tasks and self._tasks[0].done():
            self._tasks.pop(0).result()
        if not self._tasks:
            self.shut_down()

    def wait(self) -> None:
        """Wait for every task."""
        while self._tasks:
            self._tasks.pop(0).result()
        self.shut_down()

    def shut_down(self) -> None:
        """End the thread, once it has run the tasks that are left."""
        if self._executor is not None:
            self._executor.shutdown()
            self._executor = None
