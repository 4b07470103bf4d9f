"""Running the moves of a search on batches: plainly, compiled, or as CUDA graphs."""

from ._batch import RunBatch, Task
from ._packing import Packed, Packer
from ._runner import Runner

__all__ = ["Packed", "Packer", "RunBatch", "Runner", "Task"]
