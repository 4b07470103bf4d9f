"""What training gives back."""

import base64
import html
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn

from ..data import Splits
from ..errors import choose
from ..models import copy_module
from ..report.table import Table, as_html
from ..training import State
from .epoch_text import verdict
from .experiment import Row
from .storage.checkpoint import load_checkpoint
from .storage.folder import BEST, LAST
from .storage.remote import joined

_COLUMNS = {
    "train_loss": "Loss",
    "val_accuracy": "Clean",
    "val_robust_accuracy": "Robust",
    "val_proved_accuracy": "Proved",
    "ema_val_accuracy": "EMA clean",
    "ema_val_robust_accuracy": "EMA robust",
    "ema_val_proved_accuracy": "EMA proved",
}
_SHOWN_EPOCHS = 20


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run. A notebook displays it as a table of its epochs.

    Attributes:
        out: Its folder or URL.
        state: The last state. A sweep keeps none in memory.
        history: A row for each epoch, as in `metrics.jsonl`.
        best: The row of the best epoch, whose `best_weights` is "live" or "ema". It is None if
            nothing was validated.
        failure: In a sweep, why this member stopped early.
        architecture: The untrained module that was given, where the checkpoints cannot build one.
        data: The splits of the data, if that was given as a Python object.
    """

    out: str
    state: State | None = field(repr=False)
    history: list[Row] = field(repr=False)
    best: Row | None
    failure: str | None = None
    architecture: nn.Module | None = field(default=None, repr=False, compare=False)
    data: Splits | None = field(default=None, repr=False, compare=False)

    @property
    def closing(self) -> Row | None:
        """What the closing attack found for the best weights, as in `metrics.jsonl`."""
        return self.history[-1].get("closing") if self.history else None

    def module(self, checkpoint: str = "best", *, ema: bool | None = None) -> nn.Module:
        """A new module with the trained weights, in inference mode.

        Args:
            checkpoint: "best" or "last".
            ema: Take the averaged weights, or the live ones. By default, those that did better.
        """
        name = choose("checkpoint", checkpoint, {"best": BEST, "last": LAST})
        saved = load_checkpoint(joined(self.out, name))
        given = None if self.architecture is None else copy_module(self.architecture)
        return saved.module(ema=ema, model=given)

    def __fspath__(self) -> str:
        return self.out

    def _repr_html_(self) -> str:
        measured = {name for row in self.history for name in row if row[name] is not None}
        names = [name for name in _COLUMNS if name in measured]
        best_epoch = self.best["epoch"] if self.best else None
        stride = len(self.history) // _SHOWN_EPOCHS + 1
        rows = []
        for row in self.history:
            epoch = row["epoch"]
            if epoch % stride == 0 or epoch in (best_epoch, len(self.history)):
                label = f"{epoch} (best)" if epoch == best_epoch else str(epoch)
                rows.append([label, *(_cell(row, name) for name in names)])
        notes = [f"The run in {self.out}. Accuracies are of held-out data."]
        if self.failure:
            notes.append(self.failure)
        if self.best and self.closing:
            notes.append(verdict(self.best, self.closing))
        return as_html(Table(["Epoch", *(_COLUMNS[name] for name in names)], rows, notes))


class Sweep(dict[str, Run]):
    """Every member's run, by the name of its folder. A notebook displays its table and plot.

    Attributes:
        out: The sweep's folder or URL.
        table: The means over seeds, as text.
    """

    def __init__(self, runs: Mapping[str, Run], out: str, table: str, plot: bytes) -> None:
        super().__init__(runs)
        self.out, self.table, self._plot = out, table, plot

    def __fspath__(self) -> str:
        return self.out

    def _repr_html_(self) -> str:
        source = f"data:image/svg+xml;base64,{base64.b64encode(self._plot).decode()}"
        return f'<pre>{html.escape(self.table)}</pre><img alt="Accuracy by epoch" src="{source}">'


def _cell(row: Row, name: str) -> str:
    if row.get(name) is None:
        return ""
    return format(row[name], ".4f" if "loss" in name else ".1%")
