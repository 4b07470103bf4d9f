"""The file from which an evaluation resumes.

It is a SQLite database to which records are only added, so saving costs no more than what is
new, and a crash loses no more than the record being written.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .._errors import InputError, RunError, check_format

FORMAT = 1

Record = dict[str, Tensor]

_APPLICATION = 0x666E7262  # "fnrb", in the header field that SQLite keeps for file types.


class Journal:
    """Records of finished work, by the name of the sweep that they belong to.

    Args:
        path: None keeps nothing.
        identity: What must be the same for work to be resumed, by its name in messages.
        logits: The model's output on a few images, which must be nearly the same too.
    """

    def __init__(self, path: Path | None, identity: dict[str, Any], logits: Tensor) -> None:
        self.path = path
        self.database: sqlite3.Connection | None = None
        if path is None:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.database = sqlite3.connect(path, timeout=0, isolation_level=None)
            self._begin(self.database, json.loads(json.dumps(identity)), logits)
        except (sqlite3.Error, OSError) as error:
            self.close()
            raise InputError(f"Cannot use {path} for an evaluation's state: {error}.") from error
        except InputError:
            self.close()
            raise

    def _begin(
        self, database: sqlite3.Connection, identity: dict[str, Any], logits: Tensor
    ) -> None:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute("BEGIN EXCLUSIVE")
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.execute(f"PRAGMA application_id = {_APPLICATION}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
            database.execute("CREATE TABLE identity (json TEXT)")
            database.execute("CREATE TABLE records (sweep TEXT, tensors BLOB)")
            database.execute("CREATE INDEX by_sweep ON records (sweep)")
            database.execute("INSERT INTO identity VALUES (?)", [json.dumps(identity)])
            self.add("model", {"logits": logits})
        database.execute("COMMIT")
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
            raise InputError(f"{self.path} is not the state of an evaluation.")
        check_format(self.path, database.execute("PRAGMA user_version").fetchone()[0], FORMAT)
        saved = json.loads(database.execute("SELECT json FROM identity").fetchone()[0])
        different = [name for name, value in identity.items() if saved.get(name) != value]
        if not different and not _alike(next(self.records("model"))["logits"], logits):
            different = ["model"]
        if different:
            raise InputError(
                f"{self.path} is the state of another evaluation. It differs in: "
                f"{', '.join(different)}. Repeat those as they were, or delete it to start again."
            )

    def records(self, sweep: str) -> Iterator[Record]:
        if self.database is None:
            return
        query = "SELECT tensors FROM records WHERE sweep = ? ORDER BY rowid"
        with self._failures("read"):
            for (blob,) in self.database.execute(query, [sweep]):
                yield safetensors.torch.load(blob)

    def add(self, sweep: str, *records: Record) -> None:
        """Add all the records, or none."""
        if self.database is None:
            return
        rows = (
            (sweep, safetensors.torch.save({k: v.contiguous() for k, v in record.items()}))
            for record in records
        )
        with self._failures("write"):
            self.database.execute("SAVEPOINT adding")
            self.database.executemany("INSERT INTO records VALUES (?, ?)", rows)
            self.database.execute("RELEASE adding")

    def close(self) -> None:
        if self.database is not None:
            self.database.close()

    @contextmanager
    def _failures(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, safetensors.SafetensorError) as error:
            raise RunError(f"Could not {verb} {self.path}: {error}.") from error


def _alike(a: Tensor, b: Tensor) -> bool:
    """Equal but for the rounding of another device."""
    scale = float(a.nan_to_num(0, 0, 0).norm()) / max(a.numel(), 1) ** 0.5
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3 * scale)
