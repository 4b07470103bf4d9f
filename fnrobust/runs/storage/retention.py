"""Which epochs a run keeps as checkpoints, and under which names."""

import re
import shutil
from pathlib import Path

from ...files import atomic
from ..experiment import Output, Row
from ..history import History
from .checkpoint import is_whole
from .folder import BEST, LAST

NUMBERED = re.compile(r"checkpoints/(best|epoch)-\d{4,}\.safetensors")

RANKED = re.compile(r"checkpoints/best-\d{4,}\.safetensors")
"""The only files that a run ever deletes."""


def last_row(history: History) -> Row:
    """That of the last finished epoch. Before the first one, that of an epoch 0."""
    if history.rows:
        return history.rows[-1]
    return history.initial or {"epoch": 0, "step": 0}


def is_between_epochs(history: History) -> bool:
    """Whether no step has been taken since `last_row`, which so describes the current weights."""
    return history.step == last_row(history)["step"]


def is_best(history: History) -> bool:
    """Whether the last finished epoch is the best. If none has a score, the last counts as that."""
    best = history.best()
    if best is None:
        return bool(history.rows)
    return best["epoch"] == last_row(history)["epoch"]


def names_to_write(history: History, output: Output) -> list[str]:
    """The checkpoints that the current weights are to be kept as."""
    names = [LAST]
    if not is_between_epochs(history):
        return names
    epoch = last_row(history)["epoch"]
    if is_best(history):
        names.append(BEST)
    if _ranked_name(epoch) in _ranked_names(history, output):
        names.append(_ranked_name(epoch))
    if output.snapshot_every and epoch > 0 and epoch % output.snapshot_every == 0:
        names.append(_snapshot_name(epoch))
    return names


def numbered_files(folder: Path) -> set[str]:
    """The checkpoints in `checkpoints/` that have names which a run would give."""
    names = (f"checkpoints/{path.name}" for path in folder.glob("checkpoints/*"))
    return {name for name in names if NUMBERED.fullmatch(name)}


def delete_outranked(folder: Path, history: History, output: Output) -> None:
    """Delete the checkpoints of epochs that are no longer among the best few."""
    for name in numbered_files(folder) - _ranked_names(history, output):
        if RANKED.fullmatch(name):
            (folder / name).unlink()


def repair(folder: Path, history: History, output: Output) -> dict[str, int]:
    """Replace each damaged checkpoint by a whole one of the same epoch.

    Returns:
        The epoch of each one that stays damaged or missing, by its name.
    """
    epochs = {_ranked_name(row["epoch"]): row["epoch"] for row in history.ranked()}
    epochs |= {_snapshot_name(row["epoch"]): row["epoch"] for row in history.rows}
    present = numbered_files(folder)
    epochs = {name: epoch for name, epoch in epochs.items() if name in present}
    best = history.best()
    if best is not None:
        epochs[BEST] = best["epoch"]

    whole = {epoch: name for name, epoch in epochs.items() if is_whole(folder / name)}
    rewritten = names_to_write(history, output)
    lost = {}
    for name, epoch in epochs.items():
        if name in rewritten or is_whole(folder / name):
            continue
        if epoch in whole:
            with atomic(folder / name) as partial:
                shutil.copyfile(folder / whole[epoch], partial)
        else:
            lost[name] = epoch
    return lost


def _ranked_names(history: History, output: Output) -> set[str]:
    if output.keep_best == 1:
        return set()  # That one is `BEST`.
    return {_ranked_name(row["epoch"]) for row in history.ranked()[: output.keep_best]}


def _ranked_name(epoch: int) -> str:
    return f"checkpoints/best-{epoch:04d}.safetensors"


def _snapshot_name(epoch: int) -> str:
    return f"checkpoints/epoch-{epoch:04d}.safetensors"
