"""Taking a run's folder for one process, so that no other run's files are overwritten."""

import os
from collections.abc import Collection
from contextlib import suppress

from filelock import FileLock, Timeout

from ...errors import InputError
from .folder import BEST, LAST, METRICS, SEEN, STATE, STEPS_LOG
from .mirror import Mirror
from .remote import is_remote, local_path, names_at
from .retention import NUMBERED, numbered_files
from .state_file import SavedState, read_state

_LOCK = ".lock"


class LockedFolder:
    """Locks `out` for this process. It refuses a folder in which the run would lose or lack files.

    Args:
        own_files: The names of any more files that the run will write.

    Attributes:
        path: Where the files are written. For a URL that is a local folder, which `upload` sends.
    """

    def __init__(self, out: str, resume: bool | str, own_files: Collection[str]) -> None:
        self._out = out
        self._mirror = Mirror(out) if is_remote(out) else None
        self.path = self._mirror.local if self._mirror else local_path(out)
        self._lock = FileLock(self.path / _LOCK, timeout=0)
        self._check_content(resume, own_files)
        self._created = [p for p in (self.path, *self.path.parents) if not os.path.lexists(p)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing the run in {out}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
        try:
            self._check_content(resume, own_files)  # Another process may have come and gone since.
            if self._mirror:
                self._mirror.pull()
        except BaseException:
            self._release()
            raise

    def has_state(self) -> bool:
        return (self.path / STATE).exists()

    def saved_state(self) -> SavedState | None:
        """The state to resume from, if there is one."""
        return read_state(self.path / STATE) if self.has_state() else None

    def upload(self) -> None:
        """Start to send what has changed, if `out` is a URL."""
        if self._mirror:
            self._mirror.push()

    def close(self) -> None:
        """Finish the last upload, and give up the lock."""
        try:
            if self._mirror:
                self._mirror.close()
        finally:
            self._release()

    def _check_content(self, resume: bool | str, own_files: Collection[str]) -> None:
        present = {path.name for path in self.path.glob("*")} | numbered_files(self.path)
        if self._mirror:
            present |= names_at(self._out)
        if STATE in present:
            if resume:
                return
            raise InputError(
                f"{self._out} already holds a run. Continue it with --resume, or choose another "
                "--out."
            )
        if resume is True:
            raise InputError(f"There is nothing to resume in {self._out}: it has no {STATE}.")
        written = {METRICS, STEPS_LOG, SEEN, LAST, BEST, *own_files}
        taken = [name for name in present if name in written or NUMBERED.fullmatch(name)]
        if taken:
            raise InputError(
                f"{self._out} already holds {min(taken)}, which a new run would overwrite, and no "
                f"{STATE} to resume from. Choose another --out."
            )

    def _release(self) -> None:
        """Give up the lock, and remove the folders that were made if nothing was saved."""
        self._lock.release()
        with suppress(OSError):
            if not self.has_state():
                (self.path / _LOCK).unlink(missing_ok=True)
                for path in self._created:
                    path.rmdir()
