"""The record of the factories that this user has trained with.

Nothing in a run can vouch for the code that it names, since its author wrote all of it. So the
record is kept outside the run, in the user's cache.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import cache_folder
from .load import absolute, called, is_factory


def remember(name: str, options: Mapping[str, Any] | None = None) -> None:
    """Record that the user saved work made with this factory, so that it opens with no flag.

    Only a factory that this process has called is recorded, so that copying someone else's
    checkpoint approves nothing.
    """
    if is_factory(name) and absolute(name) in called:
        entry = _entry(absolute(name), options)
        with suppress(OSError):  # The cost of a read-only cache is a flag, later.
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.touch()


def is_remembered(name: str, options: Mapping[str, Any] | None = None) -> bool:
    """Whether the user has trained with exactly this stored name and these options."""
    return os.access(_entry(name, options), os.F_OK)


def untrusted(name: str, origin: object) -> InputError:
    """The error for code that only a stored file asks for."""
    return InputError(
        f"{origin} names the Python code {name}, and nothing shows that you made it here, so the "
        "code was not run. If you have read the code and trust it, add --trust-code (in Python, "
        "trust_code=True)."
    )


def _entry(name: str, options: Mapping[str, Any] | None) -> Path:
    facts = json.dumps([name, dict(options or {})], sort_keys=True, default=str)
    return cache_folder() / "trusted" / hashlib.sha256(facts.encode()).hexdigest()
