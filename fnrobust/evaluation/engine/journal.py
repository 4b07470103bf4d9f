"""The file from which a measurement resumes.

It is a SQLite database to which records are only added, so saving costs no more than what is
new, and a crash loses no more than the record being written. Each record has a checksum.
"""

import json
import logging
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ... import __version__
from ...errors import InputError, RunError, check_format
from ...files import as_stored, short_digest
from ...migrate.evaluation import NEWEST_FORMAT, UNCHECKED_CODE, upgrade_state

log = logging.getLogger("fnrobust")

Record = dict[str, Tensor]
Earlier = Mapping[str, Sequence[str]]

_APPLICATION_ID = 0x666E7262  # "fnrb", in the header field that SQLite keeps for file types.
_FAILURES = sqlite3.Error, OSError, safetensors.SafetensorError


class Journal:
    """Records of finished work. Each has a name, which several may share.

    Open it, call `accept_model` or `reject_model`, and then add records. A file that the user
    named is never discarded: if it belongs to other work, that is an error.

    Args:
        path: None keeps nothing.
        identity: What must be the same for work to be resumed, by its name in messages.
        earlier: For some of those names, the values that earlier releases stored for the same.
    """

    def __init__(
        self, path: Path | None, identity: dict[str, Any], earlier: Earlier | None = None
    ) -> None:
        self.path = path
        self._earlier = earlier or {}
        self.identity = as_stored(identity)
        self.database: sqlite3.Connection | None = None
        if path is not None:
            self._open()

    @property
    def active(self) -> bool:
        """Whether records are kept."""
        return self.database is not None

    def records(self, name: str) -> Iterator[Record]:
        """The records of a name, in the order in which they were added."""
        if self.database is None:
            return
        query = "SELECT tensors FROM records WHERE sweep = ? ORDER BY rowid"
        with self._handling_failure("read"):
            for (blob,) in self.database.execute(query, [name]):
                yield safetensors.torch.load(blob)

    def first(self, name: str) -> Record | None:
        """The first record of a name."""
        records = list(self.records(name))
        return records[0] if records else None

    def add(self, name: str, record: Record) -> None:
        if self.database is None:
            return
        # Cloned, since safetensors refuses tensors that share memory.
        blob = safetensors.torch.save({key: t.contiguous().clone() for key, t in record.items()})
        with self._handling_failure("write"):
            row = name, blob, _checksum(name, blob)
            self.database.execute("INSERT INTO records VALUES (?, ?, ?)", row)

    def accept_model(self) -> None:
        """The model computes what it did. Only now is the upgrade of an older file written."""
        if self.database is not None and self.database.in_transaction:
            with self._handling_failure("write"):
                self.database.execute("COMMIT")
            log.warning(UNCHECKED_CODE, self.path)

    def reject_model(self) -> None:
        """The model no longer computes what it did."""
        raise self._other_evaluation(["model"])

    def finish(self) -> None:
        """The whole evaluation is complete."""
        self.close()

    def close(self) -> None:
        if self.database is not None:
            self.database.close()
        self.database = None

    def _open(self) -> None:
        assert self.path is not None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.database = sqlite3.connect(self.path, timeout=0, isolation_level=None)
            self._lock_and_create(self.database)
            self._verify(self.database)
        except (*_FAILURES, json.JSONDecodeError, UnicodeError) as error:
            self.close()
            message = f"Cannot use {self.path} for an evaluation's state: {error}."
            raise InputError(message) from error
        except InputError:
            self.close()
            raise

    def _lock_and_create(self, database: sqlite3.Connection) -> None:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute("BEGIN EXCLUSIVE")
        is_empty = database.execute("SELECT 1 FROM sqlite_master").fetchone() is None
        if is_empty:
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {NEWEST_FORMAT}")
            database.execute("CREATE TABLE identity (json TEXT)")
            database.execute("CREATE TABLE records (sweep TEXT, tensors BLOB, checksum INTEGER)")
            database.execute("CREATE INDEX by_sweep ON records (sweep)")
            database.execute("INSERT INTO identity VALUES (?)", [json.dumps(self.identity)])
        database.execute("COMMIT")

    def _verify(self, database: sqlite3.Connection) -> None:
        """Refuse a file that is no state, is damaged, or is that of another evaluation."""
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise InputError(f"{self.path} is not the state of an evaluation.")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        check_format(self.path, version, NEWEST_FORMAT)
        if version < NEWEST_FORMAT:
            database.execute("BEGIN")  # Until `accept_model`, so that a refusal changes nothing.
            upgrade_state(database, self.identity["code"])
        if _is_damaged(database):
            raise InputError(f"{self.path} is damaged. Delete it to start again.")
        row = database.execute("SELECT json FROM identity").fetchone()
        stored = json.loads(row[0]) if row else {}
        different = [
            name
            for name, value in self.identity.items()
            if stored.get(name) not in (value, *self._earlier.get(name, ()))
        ]
        if different:
            raise self._other_evaluation(different)

    def _other_evaluation(self, different: list[str]) -> InputError:
        return InputError(
            f"{self.path} is the state of another evaluation. It differs in: "
            f"{', '.join(different)}. Repeat those as they were, or delete it to start again."
        )

    @contextmanager
    def _handling_failure(self, verb: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise RunError(f"Could not {verb} {self.path}: {error}.") from error


class CachedJournal(Journal):
    """A journal that names itself in a folder, and is deleted once the evaluation is complete.

    One that is stale or damaged is replaced. If none can be kept, the evaluation goes on without.
    """

    def __init__(self, folder: str | PathLike[str], identity: dict[str, Any]) -> None:
        name = short_digest(json.dumps([__version__, identity]).encode())
        super().__init__(Path(folder, f"{name}.sqlite"), identity)

    def accept_model(self) -> None:
        super().accept_model()
        if self.database is not None and self.database.execute("SELECT 1 FROM records").fetchone():
            log.warning("Resuming from %s", self.path)

    def reject_model(self) -> None:
        self._start_again()

    def finish(self) -> None:
        if self.active:  # If not, the file may be that of another process.
            self._delete()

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
    def _handling_failure(self, verb: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            self._delete()
            self._give_up(error)


def _is_damaged(database: sqlite3.Connection) -> bool:
    if database.execute("PRAGMA integrity_check").fetchone()[0] != "ok":
        return True
    rows = database.execute("SELECT sweep, tensors, checksum FROM records")
    # The records of an upgraded file have no checksum.
    return any(stored not in (None, _checksum(name, blob)) for name, blob, stored in rows)


def _checksum(name: object, blob: object) -> int:
    if not isinstance(blob, bytes):  # Damage can change a column's type.
        return -1
    return zlib.crc32(blob, zlib.crc32(str(name).encode()))
