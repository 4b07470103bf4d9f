"""Explicit random keys.

A key is an int64 tensor, and a draw is a hash (SplitMix64's finaliser) of the key and a
counter. So draws compile, vmap and give the same bits on every device, and the global
generator is never touched. Keys may have any shape, and a draw has the shape
`key.shape + shape`: N keys give N examples a stream each.

Using a key twice gives the same numbers twice. Derive new ones with `split` or `fold`.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .errors import check_range
from .tree.types import Key

__all__ = ["fold", "forked", "key", "normal", "permutation", "randint", "split", "uniform"]

# SplitMix64's unsigned constants, as signed int64.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_FOLD_SALT = 0x243F6A8885A308D3  # Keeps a key's children apart from its draws.
_BITS = 23  # So that (n + ½)/2^bits is exact in float32, and is never 0 or 1.


def key(seed: int, device: torch.device | str | None = None) -> Key:
    """The key for a seed, which is a whole number from 0 to 2^63 − 1."""
    check_range("seed", seed, at_least=0, below=2**63)
    return _hash(torch.tensor(seed, dtype=torch.int64, device=device) ^ _GOLDEN)


def fold(key: Key, data: int | Tensor) -> Key:
    """A new key for each whole number in `data`, such as a step or an example's position.

    The shapes of `key` and `data` broadcast.
    """
    check_key(key)
    return _hash((key ^ _FOLD_SALT) + data)


def split(key: Key, count: int = 2) -> Key:
    """`count` new keys along a new first axis: `a, b = split(key)`. Entry i is `fold(key, i)`."""
    check_key(key)
    return fold(key, torch.arange(count, device=key.device).view(count, *[1] * key.ndim))


def uniform(key: Key, shape: Sequence[int] = (), low: float = 0.0, high: float = 1.0) -> Tensor:
    """Float32 draws, uniform between `low` and `high`. The default range excludes both ends."""
    count = math.prod(shape)
    # Hashing is the cost, so each hash gives two draws.
    bits = _bits(key, (count + 1) // 2)
    mask = 2**_BITS - 1
    halves = [(bits & mask).float(), ((bits >> 32) & mask).float()]
    draws = torch.cat(halves, -1)[..., :count].reshape((*key.shape, *shape))
    width = (high - low) / 2**_BITS
    return draws * width + (low + width / 2)


def normal(key: Key, shape: Sequence[int] = ()) -> Tensor:
    """Standard normal float32 draws, by the Box–Muller transform."""
    count = math.prod(shape)
    u, v = uniform(key, (2, (count + 1) // 2)).unbind(-2)
    return _box_muller(u, v)[..., :count].reshape((*key.shape, *shape))


def normal_with_tails(key: Key, shape: Sequence[int] = ()) -> Tensor:
    """Standard normal float32 draws that reach 7.6, where those of `normal` end at 5.8.

    They are for proofs: in a large image, some pixel should pass 5.8 in every thousandth draw.
    """
    count = math.prod(shape)
    bits = _bits(key, (count + 1) // 2)
    # The angle takes the low bits, and the radius all the others. Floats keep a small u exact.
    u = (_shift(bits, _BITS).float() + 0.5) / 2 ** (64 - _BITS)
    v = ((bits & (2**_BITS - 1)).float() + 0.5) / 2**_BITS
    return _box_muller(u, v)[..., :count].reshape((*key.shape, *shape))


def randint(key: Key, high: int | Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Int64 draws from 0, …, `high` − 1. A tensor `high` broadcasts against the result."""
    bits = _shift(_bits(key, math.prod(shape)), 1)
    return bits.reshape((*key.shape, *shape)) % high


def permutation(key: Key, count: int) -> Tensor:
    """The numbers 0, …, `count` − 1 in random order."""
    return _bits(key, count).argsort(dim=-1, stable=True)


@contextmanager
def forked(key: Key, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed torch's global generators from `key`, and restore them afterwards.

    This is for code that takes no key, such as a module's initialisation. It covers the CPU
    and `device`. It reads the key on the host, so it belongs outside a compiled step.
    """
    check_key(key)
    seed = int(key.reshape(-1)[0])
    devices = [torch.device(device)] if torch.device(device).type == "cuda" else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for cuda in devices:
            with torch.cuda.device(cuda):
                torch.cuda.manual_seed(seed)
        yield


def check_key(key: object) -> None:
    """Refuse a seed, a generator or anything else that stands where a key should."""
    if not isinstance(key, Tensor) or key.dtype != torch.int64:
        given = f"a tensor of {key.dtype}" if isinstance(key, Tensor) else type(key).__name__
        raise TypeError(
            f"A key is an int64 tensor, not {given}. Make one with fnrobust.random.key(seed)."
        )


def _box_muller(u: Tensor, v: Tensor) -> Tensor:
    """Two normal draws for each pair of uniform ones, along the last axis."""
    radius, angle = torch.sqrt(-2 * torch.log(u)), 2 * math.pi * v
    return torch.cat([radius * torch.cos(angle), radius * torch.sin(angle)], -1)


def _bits(key: Key, count: int) -> Tensor:
    """`count` random int64s for each key, along a new last axis."""
    check_key(key)
    return _hash(key.unsqueeze(-1) + torch.arange(count, device=key.device))


def _hash(z: Tensor) -> Tensor:
    """Output number z of SplitMix64: z times the golden ratio, through its finaliser."""
    z = z * _GOLDEN
    z = _shift(z, 30).bitwise_xor_(z).mul_(_MULTIPLIERS[0])
    z = _shift(z, 27).bitwise_xor_(z).mul_(_MULTIPLIERS[1])
    return _shift(z, 31).bitwise_xor_(z)


def _shift(z: Tensor, bits: int) -> Tensor:
    """A logical shift to the right; torch's own keeps the sign."""
    return (z >> bits).bitwise_and_(2 ** (64 - bits) - 1)
