"""A run's folder, which one process writes.

The state is written first, and every other file follows from it. So after a crash at any point,
publishing the saved state again makes the folder whole.
"""

import copy
import json
import math
import re
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from filelock import FileLock, Timeout

from .._errors import InputError, RunError
from .._files import write_text
from ..training import State
from ._checkpoint import Checkpoint, save_checkpoint
from ._experiment import Experiment, Row
from ._history import History
from ._remote import RANKED, Mirror, is_remote, local_path
from ._state_file import STATE, Saved, on_host, read_state, write_state
from ._trackers import Trackers

CONFIG, METRICS, LOG = "config.toml", "metrics.jsonl", "log.txt"
LAST, BEST = "last.safetensors", "best.safetensors"

_LOCK = ".lock"
_NUMBERED = re.compile(r"checkpoints/(best|epoch)-\d{4,}\.safetensors")


class Folder:
    """Claims `out`, and saves to it in the background.

    Attributes:
        saved: The state to resume from, if there is one.
    """

    def __init__(self, out: str, resume: bool | str, experiment: Experiment) -> None:
        self.out, self.experiment = out, experiment
        self._mirror = Mirror(out) if is_remote(out) else None
        self.path = self._mirror.local if self._mirror else local_path(out)
        self._trackers = Trackers(experiment, self.path, out)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="fnrobust-save")
        self._writing: Future[None] | None = None
        self._lock = FileLock(self.path / _LOCK, timeout=0)
        self._check(resume)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing the run in {out}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
        try:
            self._check(resume)  # Another process may have come and gone since.
            if self._mirror:
                self._mirror.pull()
            self.saved: Saved | None = None
            if (self.path / STATE).exists():
                self.saved = read_state(self.path / STATE)
        except BaseException:
            self._lock.release()
            raise

    def _check(self, resume: bool | str) -> None:
        present = {path.name for path in self.path.glob("*")} | self._kept_files()
        present |= self._mirror.names() if self._mirror else set()
        if resume is True and STATE not in present:
            raise InputError(f"There is nothing to resume in {self.out}: it has no {STATE}.")
        if resume and STATE in present:
            return
        if STATE in present:
            raise InputError(
                f"{self.out} already holds a run. Continue it with --resume, or choose another "
                "--out."
            )
        numbered = filter(_NUMBERED.fullmatch, present)
        if taken := present & {METRICS, LAST, BEST, *numbered, *self.experiment.files}:
            raise InputError(
                f"{self.out} already holds {min(taken)}, which a new run would overwrite, and no "
                f"{STATE} to resume from. Choose another --out."
            )

    def _kept_files(self) -> set[str]:
        return {f"checkpoints/{path.name}" for path in self.path.glob("checkpoints/*")}

    def note(self, line: str) -> None:
        """Add to the console's transcript. A full disk is for the next save to report."""
        with suppress(OSError), (self.path / LOG).open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def save(self, state: State, history: History, identity: dict[str, Any]) -> None:
        """Copy the state, and write it while training goes on."""
        self.wait()
        self._writing = self._writer.submit(
            self._write, on_host(state), copy.deepcopy(history), identity
        )

    def poll(self) -> None:
        """Raise the error of a save that has failed."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing is not None:
                writing.result()
        except OSError as error:
            raise RunError(
                f"Could not write to {self.path}: {error.strerror}. What was saved before is "
                "whole. Make room, and continue with --resume."
            ) from error

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._writer.shutdown()
            self._trackers.close()
            try:
                if self._mirror:
                    self._mirror.close()
            finally:
                self._lock.release()

    def _write(self, state: State, history: History, identity: dict[str, Any]) -> None:
        write_state(self.path / STATE, state, history, identity)
        for name, text in self.experiment.files.items():
            write_text(self.path / name, text)
        row = history.rows[-1] if history.rows else history.initial or {"epoch": 0}
        at_boundary = history.step == row.get("step", 0)
        checkpoint = self._checkpoint(state, row if at_boundary else {"epoch": row["epoch"]})
        checkpoint = replace(checkpoint, info={**checkpoint.info, "step": history.step})
        for name in self._names(history, row) if at_boundary else [LAST]:
            (self.path / name).parent.mkdir(exist_ok=True)
            save_checkpoint(self.path / name, checkpoint)
        wanted = {_ranked_name(row) for row in self._kept(history)}
        for name in filter(RANKED.fullmatch, self._kept_files() - wanted):
            (self.path / name).unlink()
        lines = [json.dumps(_plain(row), ensure_ascii=False) + "\n" for row in history.rows]
        write_text(self.path / METRICS, "".join(lines))
        self._trackers.log([_plain(row) for row in history.rows])
        if self._mirror:
            self._mirror.push()

    def _names(self, history: History, row: Row) -> list[str]:
        """The checkpoints that the state at the end of this epoch is to be kept as."""
        names, every = [LAST], self.experiment.output.snapshot_every
        best = history.best()
        if best is row or (best is None and history.rows):
            names.append(BEST)
        if any(kept is row for kept in self._kept(history)):
            names.append(_ranked_name(row))
        if every and row["epoch"] and row["epoch"] % every == 0:
            names.append(f"checkpoints/epoch-{row['epoch']:04d}.safetensors")
        return names

    def _kept(self, history: History) -> list[Row]:
        count = self.experiment.output.keep_best
        return history.ranked()[:count] if count > 1 else []

    def _checkpoint(self, state: State, row: Row) -> Checkpoint:
        experiment = self.experiment
        info = {**experiment.info, "epoch": row["epoch"], "metrics": _plain(row)}
        if experiment.output.notes:
            info["notes"] = experiment.output.notes
        return Checkpoint(
            experiment.spec,
            experiment.loader.preprocess,
            experiment.loader.source.classes,
            {**state.params, **state.buffers},
            None if state.ema is None else {**state.ema[0], **state.ema[1]},
            prefer_ema=row.get("best_weights") == "ema",
            info=info,
        )


def _ranked_name(row: Row) -> str:
    return f"checkpoints/best-{row['epoch']:04d}.safetensors"


def _plain(row: Row) -> Row:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
