"""The file from which an evaluation resumes.

It is a SQLite database to which records are only added, so saving costs no more than what is
new, and a crash loses no more than the record being written. Format 2 adds a checksum to each
record, and a record of the model's gradients. A file of format 1 is upgraded when it is resumed.
"""

import hashlib
import json
import logging
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ... import __version__
from ...errors import InputError, RunError, check_format

log = logging.getLogger("fnrobust")

FORMAT = 2

Record = dict[str, Tensor]

_APPLICATION = 0x666E7262  # "fnrb", in the header field that SQLite keeps for file types.
_FAILURES = sqlite3.Error, OSError, safetensors.SafetensorError


class Journal:
    """Records of finished work, by the name of the stage that they belong to.

    A file that the user named is never discarded: if it cannot serve, that is an error.

    Args:
        path: None keeps nothing.
        identity: What must be the same for work to be resumed, by its name in messages.
    """

    def __init__(self, path: Path | None, identity: dict[str, Any]) -> None:
        self.path, self.identity = path, json.loads(json.dumps(identity))
        self.database: sqlite3.Connection | None = None
        self.version = FORMAT
        if path is not None:
            self._open()

    @property
    def active(self) -> bool:
        return self.database is not None

    def _open(self) -> None:
        assert self.path is not None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.database = sqlite3.connect(self.path, timeout=0, isolation_level=None)
            self._begin(self.database)
        except (*_FAILURES, json.JSONDecodeError, UnicodeError) as error:
            self.close()
            message = f"Cannot use {self.path} for an evaluation's state: {error}."
            raise InputError(message) from error
        except InputError:
            self.close()
            raise

    def _begin(self, database: sqlite3.Connection) -> None:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute("BEGIN EXCLUSIVE")
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.execute(f"PRAGMA application_id = {_APPLICATION}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
            database.execute("CREATE TABLE identity (json TEXT)")
            database.execute("CREATE TABLE records (sweep TEXT, tensors BLOB, checksum INTEGER)")
            database.execute("CREATE INDEX by_sweep ON records (sweep)")
            database.execute("INSERT INTO identity VALUES (?)", [json.dumps(self.identity)])
        database.execute("COMMIT")
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
            raise InputError(f"{self.path} is not the state of an evaluation.")
        self.version = database.execute("PRAGMA user_version").fetchone()[0]
        check_format(self.path, self.version, FORMAT)
        if database.execute("PRAGMA integrity_check").fetchone()[0] != "ok" or (
            self.version > 1
            and any(
                checksum not in (None, _checksum(name, blob))
                for name, blob, checksum in database.execute("SELECT * FROM records")
            )
        ):
            raise InputError(f"{self.path} is damaged. Delete it to start again.")
        saved = json.loads((database.execute("SELECT json FROM identity").fetchone() or ["{}"])[0])
        if self.version == 1:
            saved["code"] = self.identity.get("code")
        if different := [name for name, value in self.identity.items() if saved.get(name) != value]:
            self._differs(different)

    def _differs(self, names: list[str]) -> None:
        raise InputError(
            f"{self.path} is the state of another evaluation. It differs in: "
            f"{', '.join(names)}. Repeat those as they were, or delete it to start again."
        )

    def saved(self, name: str) -> Record | None:
        """The first record of a name."""
        return next(iter(list(self.records(name))), None)

    def check_model(self, found: dict[str, Record]) -> None:
        """Compare what the model computes with what it did, or else record that.

        Args:
            found: Records by name, whose entries "logits" and "gradients" are compared.
        """
        for name, record in found.items():
            if (saved := self.saved(name)) is not None and not _alike(saved, record):
                self._differs(["model"])
        if self.version == 1:
            self._upgrade()
        for name, record in found.items():
            if self.saved(name) is None:
                self.add(name, record)

    def _upgrade(self) -> None:
        assert self.database is not None
        with self._failures("write"):
            self.database.execute("BEGIN")
            self.database.execute("ALTER TABLE records ADD COLUMN checksum INTEGER")
            self.database.execute("UPDATE identity SET json = ?", [json.dumps(self.identity)])
            self.database.execute(f"PRAGMA user_version = {FORMAT}")
            self.database.execute("COMMIT")
        self.version = FORMAT
        log.warning(
            "%s comes from fnrobust 0.1, which did not record the model's gradients. The weights "
            "and the clean logits are the same. If the model's code has changed, delete the file.",
            self.path,
        )

    def records(self, name: str) -> Iterator[Record]:
        if self.database is None:
            return
        query = "SELECT tensors FROM records WHERE sweep = ? ORDER BY rowid"
        with self._failures("read"):
            for (blob,) in self.database.execute(query, [name]):
                yield safetensors.torch.load(blob)

    def add(self, name: str, record: Record) -> None:
        if self.database is None:
            return
        blob = safetensors.torch.save({k: v.contiguous() for k, v in record.items()})
        with self._failures("write"):
            row = name, blob, _checksum(name, blob)
            self.database.execute("INSERT INTO records VALUES (?, ?, ?)", row)

    def finish(self) -> None:
        """The evaluation is complete."""
        self.close()

    def close(self) -> None:
        if self.database is not None:
            self.database.close()
        self.database = None

    @contextmanager
    def _failures(self, verb: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise RunError(f"Could not {verb} {self.path}: {error}.") from error


class Shelf(PathLike[str]):
    """A cache folder for work in several parts, whose finished journals stay until `clear`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.finished: list[Cached] = []

    def __fspath__(self) -> str:
        return str(self.folder)

    def clear(self) -> None:
        for journal in self.finished:
            journal._delete()


class Cached(Journal):
    """A journal that names itself in a folder, and is deleted once the evaluation is complete.

    One that is stale or damaged is replaced. If none can be kept, the evaluation goes on without.
    """

    def __init__(self, folder: str | PathLike[str], identity: dict[str, Any]) -> None:
        name = hashlib.sha256(json.dumps([__version__, identity]).encode()).hexdigest()[:24]
        self.shelf = folder if isinstance(folder, Shelf) else None
        super().__init__(Path(folder, f"{name}.sqlite"), identity)

    def _open(self) -> None:
        try:
            super()._open()
        except InputError as error:
            if "locked" in str(error.__cause__):  # The same evaluation is running elsewhere.
                self._give_up(error.__cause__)
            else:
                self._start_again()

    def _start_again(self) -> None:
        self._delete()
        try:
            super()._open()
        except InputError as error:
            self._give_up(error.__cause__ or error)

    def check_model(self, found: dict[str, Record]) -> None:
        resumed = self.saved("clean") is not None
        try:
            super().check_model(found)
        except InputError:
            self._start_again()
            super().check_model(found)
        else:
            if resumed:
                log.warning("Resuming from %s", self.path)

    def finish(self) -> None:
        if self.active and self.shelf is not None:
            self.shelf.finished.append(self)
        elif self.active:
            self._delete()

    def _delete(self) -> None:
        assert self.path is not None
        self.close()
        for suffix in ("", "-journal"):
            with suppress(OSError):
                self.path.with_name(self.path.name + suffix).unlink()

    def _give_up(self, error: object) -> None:
        self.close()
        log.warning(
            "Cannot keep %s (%s), so this evaluation cannot be resumed if it is interrupted.",
            self.path,
            error,
        )

    @contextmanager
    def _failures(self, verb: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            self._delete()
            self._give_up(error)


def _checksum(name: object, blob: object) -> int:
    return zlib.crc32(blob, zlib.crc32(str(name).encode())) if isinstance(blob, bytes) else -1


def _alike(saved: Record, found: Record) -> bool:
    """Equal but for the rounding of another device, which moves a few units across a kink."""
    for name in {"logits", "gradients"} & saved.keys() & found.keys():
        a, b = saved[name].nan_to_num(0, 0, 0), found[name].nan_to_num(0, 0, 0)
        if a.shape != b.shape:
            return False
        scale = float(a.square().mean().sqrt())
        if name == "logits" and not torch.allclose(a, b, rtol=2e-4, atol=2e-4 * scale):
            return False
        if name == "gradients" and (a - b).norm() > 0.02 * a.norm():
            return False
    return True
