"""The commands as functions. `fnrobust` itself offers them, once they are first asked for."""

from ._compare import compare
from ._evaluate import evaluate
from ._export import Export, export
from ._info import Info, info

__all__ = ["Export", "Info", "compare", "evaluate", "export", "info"]
