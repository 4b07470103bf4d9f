"""A run's folder, which one process writes.

The state is written first, and every other file follows from it. So after a crash at any point,
publishing the saved state again makes the folder whole.
"""

import copy
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from safetensors.torch import save

from ...errors import InputError, RunError, printable
from ...files import atomic, write_text
from ...models.weights.files import CHECKPOINT_KEY, read_description, read_safetensors
from ...models.weights.references import Frozen
from ...plugins import remember
from ...training import State
from ...tree.types import Weights
from .._trackers import Tracked, Trackers, check_trackers
from ..experiment import Experiment, Row
from ..history import History
from ..signals import Resumable
from .checkpoint import Checkpoint, is_whole, write_checkpoint
from .remote import RANKED, Mirror, is_remote, local_path, names_at, staging
from .seen import SEEN, write_seen
from .state_file import STATE, Saved, on_host, read_state, write_state

CONFIG, METRICS, LOG = "config.toml", "metrics.jsonl", "log.txt"
STEPS_LOG = "steps.jsonl"
LAST, BEST = "last.safetensors", "best.safetensors"

_LOCK = ".lock"
_NUMBERED = re.compile(r"checkpoints/(best|epoch)-\d{4,}\.safetensors")


class _Unwritten(Resumable, RunError):
    """A save failed, and an earlier one stands."""


class _Snapshot(NamedTuple):
    state: State
    history: History
    mark: dict[str, Any]


def holds_run(out: str) -> bool:
    """Whether there is a state to resume in a folder or at a URL."""
    if ((staging(out) if is_remote(out) else local_path(out)) / STATE).exists():
        return True
    return is_remote(out) and STATE in names_at(out)


class Folder:
    """Claims `out`, and saves to it in the background.

    Nothing is written before `begin`, so a run that fails at its first step leaves no trace.
    """

    def __init__(self, out: str, resume: bool | str, experiment: Experiment) -> None:
        self.out, self.experiment, self._frozen = out, experiment, _frozen(experiment)
        check_trackers(experiment.output.trackers, experiment.output.project)
        self._mirror = Mirror(out) if is_remote(out) else None
        self.path = self._mirror.local if self._mirror else local_path(out)
        self._writer: ThreadPoolExecutor | None = None
        self._writing: list[Future[None]] = []
        self._trackers: Trackers | None = None
        self._identity: dict[str, Any] = {}
        self._held: _Snapshot | None = None
        self._notes: list[str] = []
        self._lock = FileLock(self.path / _LOCK, timeout=0)
        self._check(resume)
        self._made = [p for p in (self.path, *self.path.parents) if not os.path.lexists(p)]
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
        except BaseException:
            self._release()
            raise

    def saved(self) -> Saved | None:
        """The state to resume from, if there is one."""
        return read_state(self.path / STATE) if (self.path / STATE).exists() else None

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
        if taken := present & {
            METRICS,
            STEPS_LOG,
            SEEN,
            LAST,
            BEST,
            *numbered,
            *self.experiment.files,
        }:
            raise InputError(
                f"{self.out} already holds {min(taken)}, which a new run would overwrite, and no "
                f"{STATE} to resume from. Choose another --out."
            )

    def _kept_files(self) -> set[str]:
        return {f"checkpoints/{path.name}" for path in self.path.glob("checkpoints/*")}

    def damaged(self, history: History) -> dict[str, int]:
        """The epochs of the kept checkpoints that are not whole, and that nothing can replace."""
        best, present = history.best(), self._kept_files()
        kept = {_ranked_name(row): row["epoch"] for row in history.ranked()}
        kept |= {_snapshot_name(row): row["epoch"] for row in history.rows}
        kept = {name: epoch for name, epoch in kept.items() if name in present}
        kept |= {BEST: best["epoch"]} if best else {}
        row, at_boundary = _last_row(history)
        rewritten = self._names(history, row) if at_boundary else []
        whole = {name: name in rewritten or is_whole(self.path / name) for name in kept}
        for name in [name for name in kept if not whole[name]]:
            copies = [
                each for each in kept if kept[each] == kept[name] and is_whole(self.path / each)
            ]
            if copies:
                with atomic(self.path / name) as partial:
                    shutil.copyfile(self.path / copies[0], partial)
                whole[name] = True
        return {name: epoch for name, epoch in kept.items() if not whole[name]}

    def best_tensors(self) -> Weights | None:
        """Those that the best checkpoint holds itself, unless it is damaged or missing."""
        self.wait()
        return read_safetensors(self.path / BEST)[0] if is_whole(self.path / BEST) else None

    def note(self, line: str) -> None:
        """Add to the console's transcript. A full disk is for the next save to report."""
        self._notes.append(printable(line, lines=True) + "\n")
        if self._trackers is not None:
            notes, self._notes = self._notes, []
            with suppress(OSError), (self.path / LOG).open("a", encoding="utf-8") as file:
                file.writelines(notes)

    def begin(self, identity: dict[str, Any], train: np.ndarray, val: np.ndarray | None) -> None:
        """Write the state that is held and the images' identities, and then all that comes."""
        experiment, output, held = self.experiment, self.experiment.output, self._held
        assert held is not None
        config = _configuration(experiment)
        facts = self.path, self.out, output.project, output.notes, config, bool(output.log_every)
        steps = _lines_up_to(self.path / STEPS_LOG, held.history.step)
        self._trackers = Trackers(output.trackers, Tracked(*facts), steps)
        self._identity, self._held = identity, None
        if self._notes:
            self.note(self._notes.pop().removesuffix("\n"))
        for name, options in experiment.record.factories.values() if experiment.record else ():
            remember(name, options)
        self._submit(self._write_first, held, steps, train, val)

    def save(self, state: State, history: History, mark: dict[str, Any]) -> None:
        """Copy the state, and write it while training goes on."""
        self.wait()
        snapshot = _Snapshot(on_host(state, self._frozen), copy.deepcopy(history), mark)
        if self._trackers is None:
            self._held = snapshot
        else:
            self._submit(self._write, snapshot)

    def log_steps(self, row: Row) -> None:
        self._submit(self._write_steps, _plain(row))

    def poll(self) -> None:
        """Raise the error of a save that has failed."""
        while self._writing and self._writing[0].done():
            self._finish_one()

    def wait(self) -> None:
        while self._writing:
            self._finish_one()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._end_writer()
            if self._trackers is not None:
                self._trackers.close()
            try:
                if self._mirror:
                    self._mirror.close()
            finally:
                self._release()

    def _release(self) -> None:
        """Give up the lock, and take away what was made for a run that wrote nothing."""
        self._lock.release()
        with suppress(OSError):
            if not (self.path / STATE).exists():
                (self.path / _LOCK).unlink(missing_ok=True)
                for path in self._made:
                    path.rmdir()

    def _submit(self, write: Callable[..., None], *arguments: Any) -> None:
        self._writer = self._writer or ThreadPoolExecutor(1, thread_name_prefix="fnrobust-save")
        self._writing.append(self._writer.submit(write, *arguments))

    def _end_writer(self) -> None:
        """An idle writer would slow the steps on a CPU.

        A thread that has copied a large tensor keeps a team of OpenMP threads. While libgomp has
        more threads than processors, the step's own sleep after each operation and do not spin.
        """
        if self._writer is not None:
            self._writer.shutdown()
            self._writer = None

    def _finish_one(self) -> None:
        try:
            self._writing.pop(0).result()
        except OSError as error:
            message = f"Could not write to {self.path}: {error.strerror}."
            if not (self.path / STATE).exists():
                raise RunError(message) from error
            raise _Unwritten(f"{message} What was saved before is whole. Make room.") from error
        if not self._writing:
            self._end_writer()

    def _write_first(self, snapshot: _Snapshot, steps: list[Row], *seen: Any) -> None:
        """A resumed run may have logged steps past its state, or have outgrown its record."""
        experiment = self.experiment
        self._write(snapshot, push=False)
        if self._identity.get("outgrown") and CONFIG not in experiment.files:
            (self.path / CONFIG).unlink(missing_ok=True)
        if (self.path / STEPS_LOG).exists():
            write_text(self.path / STEPS_LOG, _json_lines(steps))
        write_seen(self.path, experiment.info.get("data", {}), *seen)
        if self._mirror:
            self._mirror.push()

    def _write_steps(self, row: Row) -> None:
        assert self._trackers is not None
        with (self.path / STEPS_LOG).open("a", encoding="utf-8") as file:
            file.write(_json_lines([row]))
        self._trackers.log_steps(row)

    def _write(self, snapshot: _Snapshot, push: bool = True) -> None:
        assert self._trackers is not None
        state, history, mark = snapshot
        write_state(self.path / STATE, state, history, {**self._identity, **mark}, self._frozen)
        for name, text in self.experiment.files.items():
            write_text(self.path / name, text)
        row, at_boundary = _last_row(history)
        checkpoint = self._checkpoint(state, row if at_boundary else {"epoch": row["epoch"]})
        checkpoint = replace(checkpoint, info={**checkpoint.info, "step": history.step})
        for name in self._names(history, row) if at_boundary else [LAST]:
            (self.path / name).parent.mkdir(exist_ok=True)
            write_checkpoint(self.path / name, checkpoint, self._frozen)
        if at_boundary and "closing" in row and is_whole(self.path / BEST):
            _record_closing(self.path / BEST, row["closing"])
        wanted = {_ranked_name(row) for row in self._kept(history)}
        for name in filter(RANKED.fullmatch, self._kept_files() - wanted):
            (self.path / name).unlink()
        write_text(self.path / METRICS, _json_lines(history.rows))
        self._trackers.log([_plain(row) for row in history.rows])
        if self._mirror and push:
            self._mirror.push()

    def _names(self, history: History, row: Row) -> list[str]:
        """The checkpoints that the state at the end of this epoch is to be kept as."""
        names, every = [LAST], self.experiment.output.snapshot_every
        best = history.best()
        is_best = best["epoch"] == row["epoch"] if best else bool(history.rows)
        if is_best:
            names.append(BEST)
        if any(kept is row for kept in self._kept(history)):
            names.append(_ranked_name(row))
        if every and row["epoch"] and row["epoch"] % every == 0:
            names.append(_snapshot_name(row))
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
            prefer_ema=state.ema is not None and row.get("best_weights") != "live",
            info=info,
        )


def _frozen(experiment: Experiment) -> Frozen:
    names = {name for name, p in experiment.module.named_parameters() if not p.requires_grad}
    return Frozen(names, experiment.spec.source if experiment.spec else None)


def _record_closing(path: Path, closing: Row) -> None:
    """Give a checkpoint the weights that won the closing attack as its default, and the figures."""
    tensors, metadata = read_safetensors(path)
    description = read_description(path, metadata)
    description["prefer_ema"] = closing["weights"] == "ema"
    description["info"]["closing"] = closing
    with atomic(path) as partial:
        partial.write_bytes(save(tensors, {CHECKPOINT_KEY: json.dumps(description)}))


def _last_row(history: History) -> tuple[Row, bool]:
    """The last epoch's row, and whether no step has been taken since."""
    row = history.rows[-1] if history.rows else history.initial or {"epoch": 0}
    return row, history.step == row.get("step", 0)


def _configuration(experiment: Experiment) -> dict[str, Any]:
    """All that is known of an experiment's settings, by section."""
    sections = {k: dict(v) if isinstance(v, Mapping) else v for k, v in experiment.info.items()}
    if experiment.record is not None:
        for key, value in experiment.record.options.items():
            section, _, name = key.partition(".")
            known = sections.get(section)
            sections[section] = {**(known if isinstance(known, dict) else {}), name: value}
        return sections
    loader, numbers = experiment.loader, experiment.settings.items()
    return {
        "train": {
            "epochs": experiment.epochs,
            "batch_size": loader.batch_size,
            "seed": experiment.seed,
        },
        "settings": {name: value for name, value in numbers if not callable(value)},
        "augment": asdict(loader.augment),
        "execution": asdict(experiment.execution),
        **sections,
    }


def _lines_up_to(path: Path, step: int) -> list[Row]:
    rows = []
    with suppress(OSError, ValueError, KeyError, TypeError):  # A crash may have cut the last line.
        for line in path.read_text("utf-8").splitlines():
            if (row := json.loads(line))["step"] <= step:
                rows.append(row)
    return rows


def _json_lines(rows: list[Row]) -> str:
    return "".join(json.dumps(_plain(row), ensure_ascii=False) + "\n" for row in rows)


def _snapshot_name(row: Row) -> str:
    return f"checkpoints/epoch-{row['epoch']:04d}.safetensors"


def _ranked_name(row: Row) -> str:
    return f"checkpoints/best-{row['epoch']:04d}.safetensors"


def _plain(row: Row) -> Row:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
