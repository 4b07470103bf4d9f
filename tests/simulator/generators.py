"""The device's random numbers, which are independent of the CPU's."""

from contextlib import contextmanager

import torch

from . import ledger

generator = torch.Generator()
capturing = False
"""From the start of a capture until one ends well."""


def seed(value):
    generator.manual_seed((value + 0x9E3779B9) % 2**64)


@contextmanager
def drawing(random):
    """If `random`, let CPU kernels draw from the device's generator."""
    if not random:
        yield
        return
    if capturing and not ledger.captures:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)
