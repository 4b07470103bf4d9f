"""Writing a run's files, which only the process of rank 0 does.

The state is written first, and every other file follows from it. So after a crash at any point,
writing the saved state again makes the folder whole.
"""

import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save

from ...errors import RunError
from ...files import write_bytes, write_text
from ...models.weights.files import CHECKPOINT_KEY, read_description, read_safetensors
from ...models.weights.references import Frozen
from ...plugins import remember
from ...training import State
from ...tree.types import Weights
from .._trackers import TrackedRun, Trackers, check_trackers
from ..experiment import Experiment, Row
from ..history import History
from ..signals import Resumable
from . import retention
from .background import Background
from .checkpoint import Checkpoint, is_whole, write_checkpoint
from .folder import BEST, CONFIG, LOG, METRICS, STATE, STEPS_LOG
from .lock import LockedFolder
from .logs import Transcript, json_lines, rows_up_to, without_nan
from .seen import Seen, write_seen
from .state_file import Identity, Latest, copy_to_host, write_state

Save = Callable[[Path, Checkpoint, bool], None]
"""`save(folder, checkpoint, is_best)`: the user's own way to keep an epoch's weights."""


class _SaveFailed(Resumable, RunError):
    """A save failed, and the folder holds a whole state."""


class _Snapshot(NamedTuple):
    """A copy of all that a save writes, which training does not change."""

    state: State
    history: History
    latest: Latest


class RunWriter:
    """Locks a run's folder, and saves to it in the background.

    Nothing is written before `start`, so a run that fails at its first step leaves no trace.

    Attributes:
        experiment: What the files describe. It is replaced when a speed-up is dropped.
    """

    def __init__(
        self, out: str, resume: bool | str, experiment: Experiment, own_save: Save | None
    ) -> None:
        check_trackers(experiment.output.trackers, experiment.output.project)
        self.experiment = experiment
        self.folder = LockedFolder(out, resume, experiment.files)
        self.transcript = Transcript(self.folder.path / LOG)
        self._out = out
        self._path = self.folder.path
        self._own_save = own_save
        self._frozen = _frozen_tensors(experiment)
        self._background = Background()
        self._first_snapshot: _Snapshot | None = None
        self._identity: Identity | None = None
        self._trackers: Trackers | None = None

    def start(self, identity: Identity, seen: Seen, *, delete_config: bool) -> None:
        """Write the state that was last given to `save`, and from now on every one.

        Args:
            delete_config: The folder's `config.toml` no longer describes the run.
        """
        snapshot, self._first_snapshot = self._first_snapshot, None
        assert snapshot is not None
        experiment, output = self.experiment, self.experiment.output
        logged_steps = rows_up_to(self._path / STEPS_LOG, snapshot.history.step)
        tracked = TrackedRun(
            folder=self._path,
            out=self._out,
            project=output.project,
            notes=output.notes,
            config=_settings_by_section(experiment),
            by_step=bool(output.log_every),
        )
        self._trackers = Trackers(output.trackers, tracked, logged_steps)
        self._identity = identity
        self.transcript.start()
        if experiment.record is not None:
            for name, options in experiment.record.factories.values():
                remember(name, options)

        def write_first() -> None:
            self._write(snapshot)
            if delete_config and CONFIG not in experiment.files:
                (self._path / CONFIG).unlink(missing_ok=True)
            if (self._path / STEPS_LOG).exists():
                write_text(self._path / STEPS_LOG, json_lines(logged_steps))
            write_seen(self._path, experiment.info.get("data", {}), seen)
            self.folder.upload()

        self._submit(write_first)

    def save(self, state: State, history: History, latest: Latest) -> None:
        """Copy the state, and write it while training goes on."""
        self._background.wait()
        snapshot = _Snapshot(copy_to_host(state, self._frozen), copy.deepcopy(history), latest)
        if self._identity is None:
            self._first_snapshot = snapshot
            return

        def write() -> None:
            self._write(snapshot)
            self.folder.upload()

        self._submit(write)

    def log_steps(self, row: Row) -> None:
        """Add a line to `steps.jsonl`."""
        self._submit(partial(self._write_steps, without_nan(row)))

    def poll(self) -> None:
        """Raise the error of a save that has failed."""
        self._background.poll()

    def best_tensors(self) -> Weights | None:
        """Those that the best checkpoint holds itself, unless it is damaged or missing."""
        self._background.wait()
        if not is_whole(self._path / BEST):
            return None
        tensors, _ = read_safetensors(self._path / BEST)
        return tensors

    def close(self) -> None:
        try:
            self._background.wait()
        finally:
            self._background.shut_down()
            if self._trackers is not None:
                self._trackers.close()
            self.folder.close()

    def _submit(self, write: Callable[[], None]) -> None:
        def task() -> None:
            try:
                write()
            except OSError as error:
                message = f"Could not write to {self._path}: {error.strerror}."
                if not self.folder.has_state():
                    raise RunError(message) from error
                message += " What was saved before is whole. Make room."
                raise _SaveFailed(message) from error

        self._background.submit(task)

    def _write_steps(self, row: Row) -> None:
        assert self._trackers is not None
        with (self._path / STEPS_LOG).open("a", encoding="utf-8") as file:
            file.write(json_lines([row]))
        self._trackers.log_steps(row)

    def _write(self, snapshot: _Snapshot) -> None:
        assert self._identity is not None and self._trackers is not None
        state, history, latest = snapshot
        write_state(self._path / STATE, state, history, self._identity, latest, self._frozen)
        for name, text in self.experiment.files.items():
            write_text(self._path / name, text)
        checkpoint = _checkpoint_of(self.experiment, state, history)
        self._write_checkpoints(checkpoint, history)
        write_text(self._path / METRICS, json_lines(history.rows))
        self._trackers.log([without_nan(row) for row in history.rows])
        has_figures = bool(history.rows or history.initial)
        if self._own_save and has_figures and retention.is_between_epochs(history):
            try:
                self._own_save(self._path, checkpoint, retention.is_best(history))
            except Exception as error:
                raise _SaveFailed(f"`save` raised {error!r}. The state is saved.") from error

    def _write_checkpoints(self, checkpoint: Checkpoint, history: History) -> None:
        output = self.experiment.output
        for name in retention.names_to_write(history, output):
            (self._path / name).parent.mkdir(exist_ok=True)
            write_checkpoint(self._path / name, checkpoint, self._frozen)
        closing = history.closing()
        if closing and retention.is_between_epochs(history) and is_whole(self._path / BEST):
            _record_closing(self._path / BEST, closing)
        retention.delete_outranked(self._path, history, output)


def _checkpoint_of(experiment: Experiment, state: State, history: History) -> Checkpoint:
    row = retention.last_row(history)
    if not retention.is_between_epochs(history):
        row = {"epoch": row["epoch"]}  # Its figures are of earlier weights.
    info = {**experiment.info, "epoch": row["epoch"], "metrics": without_nan(row)}
    if experiment.output.notes:
        info["notes"] = experiment.output.notes
    return Checkpoint(
        experiment.spec,
        experiment.loader.preprocess,
        experiment.loader.source.classes,
        {**state.params, **state.buffers},
        None if state.ema is None else {**state.ema[0], **state.ema[1]},
        prefer_ema=state.ema is not None and row.get("best_weights") != "live",
        info={**info, "step": history.step},
    )


def _frozen_tensors(experiment: Experiment) -> Frozen:
    names = {name for name, p in experiment.module.named_parameters() if not p.requires_grad}
    return Frozen(names, experiment.spec.source if experiment.spec else None)


def _record_closing(path: Path, closing: Row) -> None:
    """Give a checkpoint the weights that won the closing attack as its default, and the figures."""
    tensors, metadata = read_safetensors(path)
    description = read_description(path, metadata)
    description["prefer_ema"] = closing["weights"] == "ema"
    description["info"]["closing"] = closing
    write_bytes(path, save(tensors, {CHECKPOINT_KEY: json.dumps(description)}))


def _settings_by_section(experiment: Experiment) -> dict[str, Any]:
    """All that is known of an experiment's settings, for the trackers."""
    sections = dict(experiment.info)
    if experiment.record is not None:
        for key, value in experiment.record.options.items():
            section, _, name = key.partition(".")
            known = sections.get(section)
            sections[section] = {**(known if isinstance(known, Mapping) else {}), name: value}
        return sections
    loader = experiment.loader
    constants = {name: value for name, value in experiment.settings.items() if not callable(value)}
    return {
        "train": {
            "epochs": experiment.epochs,
            "batch_size": loader.batch_size,
            "seed": experiment.seed,
        },
        "settings": constants,
        "augment": asdict(loader.augment),
        "execution": asdict(experiment.execution),
        **sections,
    }
