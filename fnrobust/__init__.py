"""Train and evaluate adversarially robust image classifiers, with pure functions.

Each command is a function here, whose keywords are its flags. The subpackages hold the parts that
those are made of. Everything is imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._errors import InputError, RunError

if TYPE_CHECKING:
    from ._doctor import Diagnosis, doctor

__version__ = "0.1.0"

__all__ = [
    "Diagnosis",
    "InputError",
    "RunError",
    "__version__",
    "doctor",
]

_HOMES = {
    **dict.fromkeys(("Diagnosis", "doctor"), "_doctor"),
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    try:
        if name.isidentifier() and not name.startswith("_"):
            return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__name__}.{name}":
            raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
