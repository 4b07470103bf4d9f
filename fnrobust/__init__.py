"""Train and evaluate adversarially robust image classifiers, with pure functions.

Each command is a function here, whose keywords are its flags. The subpackages hold the parts that
those are made of. Everything is imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import GateError, InputError, RunError

if TYPE_CHECKING:
    from .commands.certify import certify
    from .commands.compare import compare
    from .commands.doctor import Diagnosis, doctor
    from .commands.evaluate import evaluate
    from .commands.export import Export, export
    from .commands.info import Info, info
    from .config import sweep, train
    from .report.comparison import Comparison
    from .report.report import Report

__version__ = "0.2.0"

__all__ = [
    "Comparison",
    "Diagnosis",
    "Export",
    "GateError",
    "Info",
    "InputError",
    "Report",
    "RunError",
    "__version__",
    "certify",
    "compare",
    "doctor",
    "evaluate",
    "export",
    "info",
    "sweep",
    "train",
]

_HOMES = {
    "Comparison": "report.comparison",
    "Diagnosis": "commands.doctor",
    "Export": "commands.export",
    "Info": "commands.info",
    "Report": "report.report",
    "certify": "commands.certify",
    "compare": "commands.compare",
    "doctor": "commands.doctor",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "info": "commands.info",
    "sweep": "config",
    "train": "config",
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
