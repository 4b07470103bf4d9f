"""The rule of trust: code never runs only because a stored file names it.

It runs if the user names it, passes `trust_code`, or has trained with it. Nothing in a run can
vouch for its code, since the run's author wrote all of it. So the record of what this user has
trained with is kept outside the run, in their cache.
"""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import cache_folder
from ._factories import absolute, file_of, is_factory, pin, was_loaded

log = logging.getLogger("fnrobust")


def authorise(
    name: str, options: Mapping[str, Any] | None, origin: str, *, trust_code: bool
) -> None:
    """Refuse a factory that only the stored file at `origin` asks for. Other names pass."""
    if is_factory(name) and not trust_code and not is_remembered(name, options):
        raise InputError(
            f"{origin} names the Python code {name}, and nothing shows that you made it here, so "
            "the code was not run. If you have read the code and trust it, add --trust-code (in "
            "Python, trust_code=True)."
        )


def authorise_file(what: str, sha256: str, *, trust_code: bool) -> None:
    """Refuse a file whose loading can run code, unless the user wrote it here or vouches for it.

    Naming such a file is not enough, as it looks like data.
    """
    if not trust_code and not is_remembered(sha256):
        raise InputError(
            f"{what}. Loading it can run any code that its author put in it, and nothing shows "
            "that you made it here. If you trust it, add --trust-code (in Python, trust_code=True)."
        )


def remember_file(content: bytes) -> None:
    """Record that the user wrote a file with this content, so that it opens with no flag."""
    _record(_entry(hashlib.sha256(content).hexdigest(), None))


def remember(name: str, options: Mapping[str, Any] | None = None) -> None:
    """Record that the user saved work made with this factory, so that it opens with no flag.

    Only a factory that this process has loaded is recorded, so that copying someone else's
    checkpoint approves nothing.
    """
    if is_factory(name) and was_loaded(name):
        _record(_entry(absolute(name), options))


def is_remembered(name: str, options: Mapping[str, Any] | None = None) -> bool:
    """Whether the user has trained with exactly this stored name and these options."""
    return os.access(_entry(name, options), os.F_OK)


def find_trusted_file(
    name: str, sha256: str | None, origin: str, nearby: Sequence[Path], *, trust_code: bool
) -> tuple[str, str]:
    """`pin` of an authorised factory, whose file may have moved or changed only with `trust_code`.

    Args:
        sha256: The digest of the file that built the model of the checkpoint at `origin`.
        nearby: The folders in which a run that was sent to someone may bring the file along.
    """
    path = file_of(name)
    if path is not None:
        function = name.rpartition(":")[2]
        places = [path]
        if trust_code:
            places += [folder / path.name for folder in nearby]
        found = [f"{place}:{function}" for place in places if os.access(place, os.R_OK)]
        if not found:
            raise InputError(
                f"The model of {origin} was built by {path}, which is not there. Put {path.name} "
                "into the run's folder, and add --trust-code."
            )
        unchanged = [each for each in found if pin(each)[1] == sha256]
        name = (unchanged or found)[0]
    name, digest = pin(name)
    if digest != sha256:
        changed = f"{name.rpartition(':')[0]} differs from the file that built {origin}."
        if not trust_code:
            raise InputError(f"{changed} To use the file as it is now, add --trust-code.")
        log.warning("%s It is used as it is now.", changed)
    return name, digest


def _record(entry: Path) -> None:
    with suppress(OSError):  # The cost of a read-only cache is a flag, later.
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.touch()


def _entry(name: str, options: Mapping[str, Any] | None) -> Path:
    """The empty file whose presence is the record."""
    facts = json.dumps([name, dict(options or {})], sort_keys=True, default=str)
    return cache_folder() / "trusted" / hashlib.sha256(facts.encode()).hexdigest()
