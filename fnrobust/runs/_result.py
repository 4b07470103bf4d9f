"""What training gives back."""

import base64
import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from ..data import Splits
from ..errors import choose
from ..training import State
from .experiment import Row
from .history import verdict
from .likeness import copy_of
from .storage.checkpoint import load_checkpoint
from .storage.folder import BEST, LAST
from .storage.remote import joined

_COLUMNS = {
    "train_loss": "Loss",
    "val_accuracy": "Clean",
    "val_robust_accuracy": "Robust",
    "ema_val_accuracy": "EMA clean",
    "ema_val_robust_accuracy": "EMA robust",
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
        given = None if self.architecture is None else copy_of(self.architecture)
        return saved.module(ema=ema, model=given)

    def __fspath__(self) -> str:
        return self.out

    def _repr_html_(self) -> str:
        names = [n for n in _COLUMNS if any(row.get(n) is not None for row in self.history)]
        best, stride = self.best and self.best["epoch"], len(self.history) // _SHOWN_EPOCHS + 1
        rows = [
            [f"{row['epoch']}{' (best)' * (row['epoch'] == best)}", *(_cell(row, n) for n in names)]
            for row in self.history
            if row["epoch"] % stride == 0 or row["epoch"] in (best, len(self.history))
        ]
        caption = f"The run in {self.out}. Accuracies are of held-out data. {self.failure or ''}"
        if self.best and self.closing:
            caption += verdict(self.best, self.closing)
        return _table(caption, ["Epoch", *(_COLUMNS[name] for name in names)], rows)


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
    return "" if row.get(name) is None else format(row[name], ".4f" if "loss" in name else ".1%")


def _table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = line("th", header) + "".join(line("td", row) for row in rows)
    return f"<table><caption>{html.escape(caption.strip())}</caption>{body}</table>"
