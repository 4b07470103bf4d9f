"""Train and evaluate adversarially robust image classifiers, with pure functions.

Each command is a function here, whose keywords are its flags. The subpackages hold the parts that
those are made of. Everything is imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._support.errors import InputError, RunError

if TYPE_CHECKING:
    from ._api import Export, Info, compare, evaluate, export, info
    from ._doctor import Diagnosis, doctor
    from .config import sweep, train
    from .evaluation._comparison import Comparison
    from .evaluation._report import Report

__version__ = "0.2.0"

__all__ = [
    "Comparison",
    "Diagnosis",
    "Export",
    "Info",
    "InputError",
    "Report",
    "RunError",
    "__version__",
    "compare",
    "doctor",
    "evaluate",
    "export",
    "info",
    "sweep",
    "train",
]

_HOMES = {
    **dict.fromkeys(("Export", "Info", "compare", "evaluate", "export", "info"), "_api"),
    **dict.fromkeys(("Diagnosis", "doctor"), "_doctor"),
    **dict.fromkeys(("sweep", "train"), "config"),
    "Comparison": "evaluation._comparison",
    "Report": "evaluation._report",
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
