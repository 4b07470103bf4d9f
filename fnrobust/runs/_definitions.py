"""The code and the values that the parts of a method are made of, so that a change is noticed.

A probe of what the method computes sees four steps, and calls no hook, which may have side
effects. So each part is also read: its code, and the values that the code refers to. Every finding
is a *fact*, with a name such as `the gradient hook: limit`, and a text to compare.
"""

import dis
import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..parallel import World
from ._likeness import architecture
from ._plan import Plan

Facts = dict[str, str]
Findings = Iterator[tuple[str, str]]

HOOKS = {
    "augment": "the method's augment",
    "gradient_hook": "the gradient hook",
    "preconditioner": "the preconditioner",
}
PROBED = {
    "objective": "the objective",
    "optimizer": "the optimiser",
    "perturbation": "the weight perturbation",
    "ema": "the average of the weights",
}
BEFORE_EPOCH = "before_epoch"
CODE = "its code"
"""Begins the last part of a fact's name if it is about code, and not about a value."""

_SETTING = 0.03
"""Stands in for every setting, since schedules are compared by themselves."""

_PLAIN = (bool, int, float, str, bytes, type(None), Enum, range, slice, torch.dtype)
_DEEPEST, _MOST_MEMBERS, _MOST_VALUES = 12, 1024, 2**20
_LIBRARIES = [Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))]


class Definitions:
    """The facts of a method's parts. Make it before the first step.

    A value that changes while the run goes on, such as a hook's count of its calls, is not a part
    of the definition, and is left out from then on.
    """

    def __init__(self, plan: Plan) -> None:
        method = plan.parts
        with suppress(Exception):  # It may refuse the stand-ins.
            method = plan.own_method(**dict.fromkeys(plan.settings(0), _SETTING))
        self._parts = {name: getattr(method, field) for field, name in (HOOKS | PROBED).items()}
        hook = plan.experiment.before_epoch
        self._parts[BEFORE_EPOCH] = hook if _uses_its_first_argument(hook) else None
        self._facts = self._read()

    def steady(self) -> Facts:
        """The facts that have held whenever they were read."""
        now = self._read()
        self._facts = {name: text for name, text in self._facts.items() if now.get(name) == text}
        return self._facts

    def _read(self) -> Facts:
        facts = {}
        for name, part in self._parts.items():
            facts[name] = "absent" if part is None else "present"
            facts.update(_Reader().read(part, f"{name}:", frozenset(), 0))
        return facts


class _Reader:
    """Walks from a part to all that it refers to. Each function and object is read once."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}

    def read(self, thing: Any, path: str, mentioned: frozenset[str], depth: int) -> Findings:
        """The facts of `thing`. Of its attributes and keys, code names those in `mentioned`."""
        if (text := _value_of(thing)) is not None:
            yield path, text
            return
        mentioned |= _mentioned_by(thing)
        if depth == _DEEPEST or (id(thing), mentioned) in self._seen or isinstance(thing, World):
            return
        self._seen[id(thing), mentioned] = thing
        members = _members(thing, mentioned)
        if isinstance(thing, (list, tuple, dict)) and not hasattr(thing, "_fields"):
            yield path, _digest(sorted(map(str, members)))
        yield from _code_of(thing, path)
        for name, member in islice(members.items(), _MOST_MEMBERS):
            yield from self.read(member, f"{path} {name}", mentioned, depth + 1)


def _value_of(thing: Any) -> str | None:
    """The text of a number, an array or a module. Anything else has members."""
    if isinstance(thing, np.generic):
        thing = thing.item()
    if isinstance(thing, (int, float)):
        return f"{thing:.12g}"
    if isinstance(thing, _PLAIN):
        return _digest(thing)  # A text may be a secret.
    if type(thing) in (list, tuple) and all(isinstance(item, _PLAIN) for item in thing):
        return _digest([_value_of(item) for item in thing])
    if isinstance(thing, (set, frozenset)):
        return _digest(sorted(_value_of(item) or "" for item in thing))
    if isinstance(thing, np.ndarray) and thing.dtype.kind in "biuf":
        thing = torch.from_numpy(thing.astype(np.float64))
    if isinstance(thing, Tensor) and not isinstance(thing, nn.Parameter):
        return _tensor_text(thing)
    if isinstance(thing, nn.Module):
        return _digest(re.sub(r"0x[0-9a-f]+", "", repr(architecture(thing))))
    return None


def _tensor_text(tensor: Tensor) -> str:
    """Its shape and two sums, rounded so that they agree between machines."""
    if tensor.layout != torch.strided or tensor.is_meta:
        return str(list(tensor.shape))
    values = tensor.detach().flatten()[:: 1 + tensor.numel() // _MOST_VALUES].cpu()
    values = (values.abs() if values.is_complex() else values).double()
    ramp = torch.linspace(1, 2, len(values), dtype=torch.float64)
    sums = [values.abs() @ ramp, values.clamp(min=0) @ ramp.square()]
    return f"{list(tensor.shape)} {sums[0]:.6g} {sums[1]:.6g}"


def _code_of(thing: Any, path: str) -> Findings:
    """The code of a user's function, or the name of anything else that can be called."""
    if isinstance(thing, FunctionType) and not _is_installed(thing):
        codes = list(_nested(thing.__code__))
        names = {name for code in codes for name in code.co_names}
        floats = {each for code in codes for each in code.co_consts if isinstance(each, float)}
        # Bytecode differs between versions of Python, and what it mentions does not.
        yield f"{path} {CODE}", _digest([sorted(names), thing.__code__.co_freevars, sorted(floats)])
        steps = [_instructions(code) for code in codes]
        yield f"{path} {CODE} in {sys.implementation.cache_tag}", _digest(steps)
    elif callable(thing):
        # A library's public names last, where its private ones may change with any release.
        name = getattr(thing, "__qualname__", type(thing).__qualname__)
        name = name.partition(".<locals>")[0].rpartition(".")[2]
        if not name.startswith("_"):
            yield f"{path} {CODE}", _digest(name)


def _members(thing: Any, mentioned: frozenset[str]) -> Mapping[Any, Any]:
    """What a thing refers to, by name."""
    if isinstance(thing, FunctionType):
        return _variables(thing)
    if isinstance(thing, MethodType):
        return {"method": thing.__func__, "self": thing.__self__}
    if isinstance(thing, partial):
        return {"function": thing.func, **dict(enumerate(thing.args)), **thing.keywords}
    if isinstance(thing, (list, tuple)):
        return dict(zip(getattr(thing, "_fields", range(len(thing))), thing, strict=True))
    if isinstance(thing, dict):
        plain = {key: value for key, value in thing.items() if isinstance(key, (str, int))}
        return {key: value for key, value in plain.items() if key in mentioned} or plain
    if isinstance(thing, (ModuleType, type)) and _is_installed(thing):
        return {}
    attributes = dict(getattr(thing, "__dict__", {}))
    if _is_installed(type(thing)) and (callable(thing) or _is_ours(thing)):
        return {name: value for name, value in attributes.items() if not name.startswith("_")}
    attributes = _class_attributes(thing) | attributes
    return {name: attributes[name] for name in sorted(mentioned & attributes.keys())}


def _variables(function: FunctionType) -> dict[str, Any]:
    """A function's defaults and free variables, and in a user's function the globals it names."""
    code, found = function.__code__, {}
    if not _is_installed(function):
        for each in (step for part in _nested(code) for step in dis.get_instructions(part)):
            if each.opname == "LOAD_GLOBAL" and each.argval in function.__globals__:
                found[each.argval] = function.__globals__[each.argval]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not yet set.
            found[name] = cell.cell_contents
    arguments = reversed(code.co_varnames[: code.co_argcount])
    found.update(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
    return found | (function.__kwdefaults__ or {})


def _class_attributes(thing: Any) -> dict[str, Any]:
    """The methods and constants of an object's classes, as far as the user wrote them."""
    classes = [each for each in type(thing).__mro__ if not _is_installed(each)]
    return {name: value for each in reversed(classes) for name, value in vars(each).items()}


def _mentioned_by(thing: Any) -> frozenset[str]:
    """The attributes and keys that the user's code in a function or an object names."""
    if isinstance(thing, MethodType):
        return _mentioned_by(thing.__func__)
    if isinstance(thing, partial):
        return _mentioned_by(thing.func)
    if isinstance(thing, FunctionType):
        codes = [] if _is_installed(thing) else list(_nested(thing.__code__))
        words = (word for code in codes for word in (*code.co_names, *code.co_consts))
        return frozenset(word for word in words if isinstance(word, str))
    methods = _class_attributes(thing)
    methods = {k: v for k, v in methods.items() if isinstance(v, FunctionType) and k != "__init__"}
    return frozenset({"__call__"} & methods.keys()).union(*map(_mentioned_by, methods.values()))


def _uses_its_first_argument(hook: Any) -> bool:
    """A `before_epoch` that never touches the state, as one that prints, cannot change a run."""
    if not isinstance(hook, FunctionType) or not hook.__code__.co_argcount:
        return True
    first = hook.__code__.co_varnames[0]
    steps = dis.get_instructions(hook)
    named = (each.argval if isinstance(each.argval, tuple) else (each.argval,) for each in steps)
    return any(first in names for names in named)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    """The bytecode, in which comments, docstrings and the names of locals leave no mark."""
    found: list[tuple[str, Any]] = []
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasconst and not isinstance(each.argval, CodeType):
            found.append((each.opname, _value_of(each.argval) or each.argval))
        elif each.opcode in dis.hasname:
            found.append((each.opname, each.argval))
        elif each.opcode not in dis.hasconst:
            found.append((each.opname, each.arg))
    return found


def _is_ours(thing: Any) -> bool:
    return type(thing).__module__.startswith("fnrobust.")


def _is_installed(thing: FunctionType | ModuleType | type) -> bool:
    """Whether this is a library's code, which may be upgraded between two parts of a run."""
    if isinstance(thing, FunctionType):
        file = thing.__code__.co_filename
    else:
        module = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
        file = getattr(module, "__file__", None) or ""
        if module is not None and not file:
            return module.__name__ != "__main__"
    path = Path(file)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or any(path.is_relative_to(folder) for folder in _LIBRARIES)


def _digest(thing: Any) -> str:
    return hashlib.sha256(repr(thing).encode(errors="replace")).hexdigest()[:16]
