"""Exporting with dynamic sizes, even where the example has a size of 1."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch


@contextmanager
def for_any_size(*, as_if_tracing: bool) -> Iterator[None]:
    """Keep torch.export from fixing a side that is 1 in the example, such as a last feature map's.

    Args:
        as_if_tracing: Say that torch.jit is tracing. Only then do the ViTs of transformers resample
            their positions at their own size too, as they do at any other. This patches
            `torch.jit.is_tracing` for the whole process, within the block.
    """
    from torch.fx.experimental import _config

    tracing = mock.patch.object(torch.jit, "is_tracing", lambda: True)
    oblivious = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with oblivious, tracing if as_if_tracing else nullcontext():
        yield
