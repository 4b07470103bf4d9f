"""What a model, a threat model and an attack are, by their content, for resuming."""

import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import random, tree
from ...attacks import ThreatModel
from ..inputs.examples import digest
from ..inputs.model import Logits, true_float32
from .journal import Record

_LIBRARIES = {"torch", "numpy", "scipy", "optree", *sys.stdlib_module_names}
_DEPTH = 16


def behaviour(model: Logits, threat: ThreatModel, x: Tensor, randomised: bool) -> Record:
    """The model's logits and input gradients at some images, and at points near them.

    Those points lie between the levels of an 8-bit image, where rounding in the model shows.
    """
    keys = random.split(random.key(0, x.device), len(x))
    points = torch.cat([x, threat.sample(keys, x)])

    def value(z: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(z)
        return logits @ torch.arange(1, logits.shape[1] + 1).sin().to(logits), logits

    def measured() -> Record:
        with random.forked(random.key(0), x.device), true_float32(x.device):
            each = [tree.value_and_grad(value, z)[1:] for z in points.split(1)]
        logits, gradients = (torch.cat(column).float().cpu() for column in zip(*each, strict=True))
        stride = gradients.numel() // 2**16 | 1
        return {"logits": logits, "gradients": gradients.flatten()[::stride]}

    found = measured()
    if randomised and not torch.allclose(found["logits"], measured()["logits"], atol=1e-5):
        return {}  # Its draws do not come from torch's generator.
    return found


def content_digest(thing: object) -> str:
    """A digest of an object's code, and of the values that it holds or that its code names.

    Lists, dictionaries and sets that functions name are left out, as they are often counters or
    logs.
    """
    found = hashlib.sha256()
    for part in _contents(thing, {}, 0):
        found.update(f"{part}\0".encode(errors="replace"))
    return found.hexdigest()


def _contents(thing: Any, seen: dict[int, Any], depth: int) -> Iterator[object]:
    if isinstance(thing, (int, float, complex, str, bytes, type(None), np.generic)):
        yield repr(thing)
    elif isinstance(thing, Tensor):
        yield digest(str(thing.shape), [thing])
    elif isinstance(thing, np.ndarray):
        yield hashlib.sha256(thing.tobytes()).hexdigest()
    elif id(thing) not in seen and depth < _DEPTH:
        seen[id(thing)] = thing
        yield getattr(thing, "__name__", type(thing).__name__)
        for part in _parts(thing):
            yield from _contents(part, seen, depth + 1)


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, (tuple, list)):
        return list(thing)
    if isinstance(thing, dict):
        return [part for item in thing.items() for part in item]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, thing.keywords]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.CodeType):
        return [thing.co_code, *thing.co_names, *thing.co_consts]
    if isinstance(thing, nn.Module):
        return [type(thing), *thing.state_dict().values()]
    owner = thing if isinstance(thing, (type, types.FunctionType)) else type(thing)
    if (package := str(owner.__module__).partition(".")[0]) in _LIBRARIES:
        return []
    if isinstance(thing, type):
        methods = [each for each in vars(thing).values() if isinstance(each, types.FunctionType)]
        return [] if package == "fnrobust" else [*thing.__bases__, *methods]
    if not isinstance(thing, types.FunctionType):
        return [type(thing), *getattr(thing, "__dict__", {}).values()]
    if package == "fnrobust":
        return list(_cells(thing))
    named = [*_cells(thing), *(thing.__globals__.get(name) for name in _names(thing.__code__))]
    values = [each for each in named if not isinstance(each, (list, dict, set))]
    return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, *values]


def _cells(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has no value yet.
            continue


def _names(code: types.CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]
