"""Reading a `torch.save` file with `weights_only=True`, whatever objects lie beside its tensors.

Training scripts save losses, `partial`s, paths and NumPy values there. The pickle is first read as
a list of instructions, to find the classes and functions that it names. torch is then given an
inert substitute for each. Nothing that the file names is imported or called, apart from torch's own
list of safe types.
"""

import io
import pickle
import pickletools
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ...errors import InputError
from ...torch_internals.pickles import current_name

SAVE_WEIGHTS = "Save the weights alone: torch.save(model.state_dict(), FILE)."

_PICKLES_BEFORE_CONTENT = 3  # In torch's former format: a mark, a version and the system.


class Placeholder:
    """Stands in for an object, and keeps nothing of it but whether it was an `nn.Module`."""

    is_module = False

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        self.is_module = isinstance(state, dict) and "_parameters" in state


# torch's unpickler fills only real lists and dictionaries, and calls only what it was given.
class _List(list[object]):
    """Calling it gives an empty list."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _Dictionary:
    """Calling it gives an empty dictionary."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _Class:
    """Calling it gives a class, for a result that is itself called."""

    def __new__(cls, *arguments: object) -> Any:
        return Placeholder


_SUBSTITUTES: dict[str, type] = {
    "APPEND": _List,
    "APPENDS": _List,
    "SETITEM": _Dictionary,
    "SETITEMS": _Dictionary,
    "REDUCE": _Class,
    "NEWOBJ": _Class,
}
"""What takes the place of a callable, if a pickle applies this instruction to its result."""


class _Named(NamedTuple):
    """On a pickle's stack: a class or a function, or else what a call of it returned."""

    name: str
    called: bool = False


def unpickle(path: Path) -> object:
    """The content of a file, with a `Placeholder` for each object that is not plain data."""
    with path.open("rb") as stored:
        try:
            file = _without_sources(stored)
            protocol = max(opcode.proto for opcode, _, _ in _instructions(file))
            substitutes = _substitutes(file) if protocol <= 2 else None
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle can fail in almost any way.
            raise InputError(
                f"{path} is truncated, damaged, or not a safetensors or torch.save file of weights."
            ) from error
        if substitutes is None:
            raise InputError(
                f"{path} was saved with a pickle protocol above 2, which torch cannot read without "
                f"running code. {SAVE_WEIGHTS}"
            )
        file.seek(0)
        return _load(file, substitutes, path)


def _load(file: BinaryIO, substitutes: dict[str, type], path: Path) -> object:
    try:
        with _only_allowed(substitutes):
            return torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and wanted:
            raise InputError(
                f"{path} is a pickle that would run code ({wanted[1]}), so it was not loaded. "
                f"{SAVE_WEIGHTS}"
            ) from error
        raise InputError(
            f"{path} is truncated or damaged, or else holds an object that cannot be skipped, "
            f"such as a subclass of Tensor. {SAVE_WEIGHTS}"
        ) from error


@contextmanager
def _only_allowed(substitutes: dict[str, type]) -> Iterator[None]:
    """Set aside what the caller has allowed, which could not take substitutes as its arguments."""
    allowed_before = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    pairs = [(kind, name) for name, kind in substitutes.items()]
    try:
        with torch.serialization.safe_globals([Placeholder, *pairs]):
            yield
    finally:
        torch.serialization.add_safe_globals(allowed_before)


def _substitutes(file: BinaryIO) -> dict[str, type]:
    """A substitute for each class or function that the file names.

    This follows the pickle's stack, without building anything, to see what is done with the result
    of each call: a result that is appended to must be a list, for example. torch prefers its own
    safe types to these substitutes.
    """
    found: dict[str, type] = {}
    stack: list[_Named | None] = []
    marks: list[int] = []
    memo: dict[int, _Named | None] = {}
    for opcode, argument, _ in _instructions(file):
        if opcode.name == "GLOBAL":
            name = current_name(*argument.split(" "))
            found.setdefault(name, Placeholder)
            stack.append(_Named(name))
        elif opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            target = _take_operands(opcode, stack, marks)
            if target is not None and target.called and opcode.name in _SUBSTITUTES:
                found[target.name] = _SUBSTITUTES[opcode.name]
            stack.extend(_result(opcode.name, target) for _ in opcode.stack_after)
    return found


def _take_operands(
    opcode: pickletools.OpcodeInfo, stack: list[_Named | None], marks: list[int]
) -> _Named | None:
    """Remove them from the stack, and return the first, which is the one that is acted on."""
    count = len(opcode.stack_before)
    if pickletools.markobject in opcode.stack_before:
        del stack[marks.pop() :]
        count = opcode.stack_before.index(pickletools.markobject)
    operands = [stack.pop() for _ in range(count)]
    return operands[-1] if operands else None


def _result(instruction: str, target: _Named | None) -> _Named | None:
    """What an instruction that acts on `target` leaves on the stack. None is any plain value."""
    if target is None:
        return None
    if instruction in ("REDUCE", "NEWOBJ"):
        return None if target.called else _Named(target.name, called=True)
    return target if instruction in ("BUILD", *_SUBSTITUTES) else None


def _without_sources(file: BinaryIO) -> BinaryIO:
    """The file, with a plain call in the place of each reference to a layer's source code.

    torch's former format refers to a layer's class by ("module", class, file, source), which its
    safe unpickler refuses.
    """
    references: list[tuple[int, int]] = []
    start = 0
    since_mark: list[str] = []
    for opcode, _, position in _instructions(file):
        if opcode.name == "MARK":
            start, since_mark = position, []
        elif opcode.name == "BINPERSID" and since_mark[4:] == ["TUPLE"]:
            # A tuple of four items. A reference to a storage has more.
            references.append((start, position))
        elif not opcode.name.endswith("PUT"):
            since_mark.append(opcode.name)
    if not references:
        return file
    file.seek(0)
    content = bytearray(file.read())
    for start, end in reversed(references):
        content[end : end + 1] = pickle.REDUCE
        content[start:start] = pickle.GLOBAL + b"a_layers\nclass\n"
    return io.BytesIO(content)


def _instructions(file: BinaryIO) -> Iterator[tuple[pickletools.OpcodeInfo, Any, Any]]:
    """Those of the pickle that holds a file's content, each with its argument and its position."""
    file.seek(0)
    if file.read(4) == b"PK\x03\x04":
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            yield from pickletools.genops(io.BytesIO(archive.read(f"{folder}/data.pkl")))
    else:
        file.seek(0)
        for _ in range(_PICKLES_BEFORE_CONTENT):
            list(pickletools.genops(file))
        yield from pickletools.genops(file)
