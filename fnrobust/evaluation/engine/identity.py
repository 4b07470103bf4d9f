"""Telling whether a model, a threat model, a goal or a measurement is still the same.

A model is known by a probe: its logits and gradients at a few points. The other parts are known by
a digest of their code and settings. A probe would not do for those, since a radius for each example
or a threshold can change without a sign on the few examples that a probe sees.
"""

import functools
import hashlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import probe, random, tree
from ...migrate.evaluation import earlier_descriptions
from ...rows import finite_part
from ...threats import ThreatModel
from ..inputs.examples import digest
from ..inputs.model import true_float32
from ..inputs.outputs import Logits
from .journal import Record

PROBED_IMAGES = 4

LOGIT_TOLERANCE = 2e-4
"""How far a logit may move on another device, as a share of the logits' size."""

# Another device rounds differently, which moves a few units across the kink of a ReLU.
_TOLERANCES = {"logits": LOGIT_TOLERANCE, "gradients": 0.02}
_GRADIENT_VALUES = 2**16  # About this many are stored.
_LIBRARIES = {"torch", "numpy", "scipy", "optree", *sys.stdlib_module_names}
_DEEPEST = 16


def model_probe(model: Logits, threat: ThreatModel, x: Tensor) -> probe.Probe:
    """The model's logits and input gradients at some images, and at allowed points near them.

    Those points lie between the levels of an 8-bit image, where rounding in the model shows.
    """

    def mixed_logits(z: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(z)
        return logits @ torch.arange(1, logits.shape[1] + 1).sin().to(logits), logits

    def outputs() -> dict[str, list[Tensor]]:
        keys = random.split(random.key(0, x.device), len(x))
        logits, gradients = [], []
        with true_float32(x.device):
            for point in torch.cat([x, threat.sample(keys, x)]).split(1):
                _, point_logits, gradient = tree.value_and_grad(mixed_logits, point)
                logits.append(finite_part(point_logits))
                gradients.append(finite_part(gradient))
        values = torch.cat(gradients).flatten()
        odd_stride = (len(values) // _GRADIENT_VALUES) | 1  # Odd, so that it visits every column.
        return {"logits": [torch.cat(logits)], "gradients": [values[::odd_stride]]}

    return outputs


def probe_record(model: probe.Probe, device: torch.device) -> Record:
    """What a probe of the model gives, as a journal stores it."""
    outputs = probe.outputs_of(model, device)
    return {name: torch.tensor(values) for name, (values,) in outputs.items()}


def has_changed(stored: Record, model: probe.Probe, device: torch.device) -> bool:
    """Whether a probe of the model no longer gives its stored record."""
    for name, values in stored.items():
        outputs = {name: [finite_part(values).flatten().tolist()]}
        if probe.changed(outputs, model, device, tolerance=_TOLERANCES[name]):
            return True
    return False


def content_digest(thing: object) -> str:
    """A digest of an object's code, and of the values that it holds or that its code names.

    Lists, dictionaries and sets that functions name are left out, as they are often counters or
    logs. States hold these digests, so a change in what is digested keeps them from resuming.
    """
    return _digest_of(_texts(thing, {}, 0))


def earlier_digests(threat: ThreatModel) -> list[str]:
    """What the states of earlier releases may have in place of `content_digest(threat)`."""
    return [_digest_of(texts) for texts in earlier_descriptions(list(_texts(threat, {}, 0)))]


def _digest_of(texts: Iterable[str]) -> str:
    whole = hashlib.sha256()
    for text in texts:
        whole.update(f"{text}\0".encode(errors="replace"))
    return whole.hexdigest()


def _texts(thing: Any, visited: dict[int, Any], depth: int) -> Iterator[str]:
    if isinstance(thing, (int, float, complex, str, bytes, type(None), np.generic)):
        yield repr(thing)
    elif isinstance(thing, Tensor):
        yield digest(str(thing.shape), [thing])
    elif isinstance(thing, np.ndarray):
        yield hashlib.sha256(thing.tobytes()).hexdigest()
    elif id(thing) not in visited and depth < _DEEPEST:
        visited[id(thing)] = thing  # Holding it keeps its id from being used again.
        yield str(getattr(thing, "__name__", type(thing).__name__))
        for part in _parts(thing):
            yield from _texts(part, visited, depth + 1)


def _parts(thing: Any) -> list[Any]:
    """What an object is made of. The code of libraries and of fnrobust is not looked into."""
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
    definition = thing if isinstance(thing, (type, types.FunctionType)) else type(thing)
    package = str(definition.__module__).partition(".")[0]
    if package in _LIBRARIES:
        return []
    if isinstance(thing, type):
        return [] if package == "fnrobust" else _parts_of_class(thing)
    if isinstance(thing, types.FunctionType):
        return _closure_of(thing) if package == "fnrobust" else _parts_of_function(thing)
    return [type(thing), *getattr(thing, "__dict__", {}).values()]


def _parts_of_class(cls: type) -> list[Any]:
    methods = [each for each in vars(cls).values() if isinstance(each, types.FunctionType)]
    return [*cls.__bases__, *methods]


def _parts_of_function(function: types.FunctionType) -> list[Any]:
    global_values = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    named = [*_closure_of(function), *global_values]
    constants = [each for each in named if not isinstance(each, (list, dict, set))]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *constants]


def _closure_of(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # It has no value yet.
            continue
    return values


def _names_in(code: types.CodeType) -> list[str]:
    """The global names that some code reads, with those of the functions that it defines."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def settings_digest(thing: object) -> str:
    """`content_digest`, which also covers the constants and properties of the object's classes."""
    members = []
    for cls in type(thing).__mro__:
        if cls.__module__.partition(".")[0] not in {"fnrobust", *_LIBRARIES}:
            for name, member in vars(cls).items():
                if not name.startswith("__") and not isinstance(member, (list, dict, set)):
                    members.append(_function_behind(member))
    return content_digest((thing, members))


def _function_behind(member: object) -> object:
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
