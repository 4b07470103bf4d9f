"""The rule of trust: a stored file cannot authorise the code that it names.

The code runs if the user names it, passes `trust_code`, or made the run.
"""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import InputError
from ..models import ModelSpec
from ..models.weights.files import CHECKPOINT_KEY
from ..plugins import file_of, is_factory, is_remembered, pin, untrusted
from .storage.remote import is_remote, local_path

log = logging.getLogger("fnrobust")

_SAVING_SECONDS, _SAVING_RATE = 10, 1e6
"""From the end of its epoch to the disk, a checkpoint gets so long, and a second a megabyte."""


def authorise(
    name: str, options: Mapping[str, Any] | None, origin: str, *, trust_code: bool
) -> None:
    """Refuse a factory that only the stored file at `origin` asks for. Other names pass."""
    if not is_factory(name) or trust_code or is_remembered(name, options):
        return
    if options or is_remote(origin) or not _made_here(name, local_path(origin)):
        raise untrusted(name, origin)


def trusted_spec(spec: ModelSpec, origin: str, *, trust_code: bool) -> ModelSpec:
    """A checkpoint's spec, once its code may run, with that code where it now lies."""
    if not is_factory(spec.name):
        return spec
    authorise(spec.name, spec.options, origin, trust_code=trust_code)
    name, function = spec.name, spec.name.rpartition(":")[2]
    if (path := file_of(name)) is not None:
        # A run that was sent to someone brings its file along, inside its folder or beside it.
        near = [] if is_remote(origin) or not trust_code else local_path(origin).resolve().parents
        places = [path, *(folder / path.name for folder in near[:3])]
        if not (found := [f"{p}:{function}" for p in places if os.access(p, os.R_OK)]):
            raise InputError(
                f"The model of {origin} was built by {path}, which is not there. Put {path.name} "
                "into the run's folder, and add --trust-code."
            )
        name = next((each for each in found if pin(each)[1] == spec.sha256), found[0])
    name, digest = pin(name)
    if digest != spec.sha256:
        changed = f"{name.rpartition(':')[0]} differs from the file that built {origin}."
        if not trust_code:
            raise InputError(f"{changed} To use the file as it is now, add --trust-code.")
        log.warning("%s It is used as it is now.", changed)
    return replace(spec, name=name, sha256=digest)


def _made_here(name: str, stored: Path) -> bool:
    """Whether the file system shows that this user trained with the file, in this place.

    This serves runs that the record in the cache does not know. A copy, a download or an archive
    cannot set a file's change time, so only a checkpoint that is still where training wrote it
    has the time of its own epoch.
    """
    code, here, folder = file_of(name), Path.cwd(), stored.resolve().parent
    folder = folder.parent if folder.name == "checkpoints" else folder
    if code is None or not os.access(code, os.R_OK) or code != code.resolve():
        return False
    if code.is_relative_to(folder) and not here.is_relative_to(folder):
        return False
    if not (code.is_relative_to(here) or folder.is_relative_to(here)):
        return False
    transcript = folder / "log.txt"  # It is appended to, so a copy's two times would differ.
    if transcript.exists() and transcript.stat().st_mtime_ns != transcript.stat().st_ctime_ns:
        return False
    witnesses = {stored, folder / "best.safetensors", folder / "last.safetensors"}
    return any(_written_by_training(path, name, code.stat().st_ctime) for path in witnesses)


def _written_by_training(path: Path, name: str, code_changed: float) -> bool:
    try:
        with safe_open(path, "pt") as file:
            saved = json.loads(file.metadata()[CHECKPOINT_KEY])
        row, status = saved["info"]["metrics"], path.stat()
        ended = datetime.fromisoformat(row["time"]).timestamp()  # Rounded down to a second.
        latest = ended + _SAVING_SECONDS + status.st_size / _SAVING_RATE
        inode = path.parent.stat().st_ino
        return (
            saved["spec"]["name"] == name
            and status.st_uid == getattr(os, "getuid", int)()
            and code_changed < min(ended + 1, status.st_mtime) - max(row["elapsed_seconds"], 0)
            and ended - 1 <= status.st_mtime <= status.st_ctime <= latest
            and saved.get("folder_inode", inode) == inode
        )
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError):
        return False
