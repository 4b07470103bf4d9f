from ..tree.types import Batches  # noqa: F401
