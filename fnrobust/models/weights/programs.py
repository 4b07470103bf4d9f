"""Telling files that hold a whole program from files of weights, without loading either."""

import os
import zipfile
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from ...errors import InputError


class Program(NamedTuple):
    """A format, and how to evaluate a model that is stored in it."""

    name: str
    advice: str


_AS_SUBJECT = "It holds a whole model, and not only weights. Run: fnrobust evaluate FILE --data …"
_IN_A_FACTORY = (
    "fnrobust does not open that format. If you trust the file, write a function that returns its "
    "model, and name it with --model FILE.py:FACTORY."
)
_CONVERT = (
    "fnrobust does not open that format. Convert it to ONNX, or call its runtime from a module of "
    "your own, and name that with --model FILE.py:FACTORY."
)
TORCHSCRIPT = Program("a TorchScript program", _AS_SUBJECT)
EXPORTED = Program("a torch.export program (.pt2)", _AS_SUBJECT)
ONNX = Program("an ONNX model", _AS_SUBJECT)
_PACKAGE = Program("a torch.package archive", _IN_A_FACTORY)
_KERAS = Program("a Keras or HDF5 file", _CONVERT)
_TFLITE = Program("a TensorFlow Lite model", _CONVERT)

_MEMBERS = {
    "archive_format": EXPORTED,
    "serialized_exported_program.json": EXPORTED,  # As torch wrote it before 2.8.
    "constants.pkl": TORCHSCRIPT,
    "extern_modules": _PACKAGE,
    "model.weights.h5": _KERAS,
}
"""The file that marks each kind of zip archive."""

_VARINT, _BYTES = 0, 2  # Two of the wire types of a protocol buffer.
_ONNX_FIELDS = {(1, _VARINT), (7, _BYTES)}  # A model's version and its graph.
_MOST_FIELDS = 100_000


def program_in(path: Path) -> Program | None:
    """The format of a file that holds a program, whatever its name. A truncated one has none."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(8)
            if start.startswith(b"PK\x03\x04"):
                return _program_in_archive(file)
            if start == b"\x89HDF\r\n\x1a\n":
                return _KERAS
            if start[4:] == b"TFL3":
                return _TFLITE
            return ONNX if _protobuf_fields(file) >= _ONNX_FIELDS else None
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None


def refuse_program(path: Path, location: object = None) -> None:
    """Name the format of a program that was given in place of weights.

    Args:
        location: What the user called the file, if `path` is a copy of it.
    """
    program = program_in(path)
    if program is not None:
        raise InputError(f"{location or path} is {program.name}. {program.advice}")


def _program_in_archive(file: BinaryIO) -> Program | None:
    with zipfile.ZipFile(file) as archive:
        members = {PurePosixPath(name).name for name in archive.namelist()}
    return next((program for mark, program in _MEMBERS.items() if mark in members), None)


def _protobuf_fields(file: BinaryIO) -> set[tuple[int, int]]:
    """The number and wire type of each outermost field, if the whole file is a protocol buffer."""
    fields: set[tuple[int, int]] = set()
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    for _ in range(_MOST_FIELDS):
        number, wire_type = divmod(_varint(file), 8)
        value = _varint(file)
        end = file.tell() + (value if wire_type == _BYTES else 0)
        if number == 0 or wire_type not in (_VARINT, _BYTES) or end > size:
            break
        fields.add((number, wire_type))
        if file.seek(end) == size:
            return fields
    return set()


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)  # At the end of the file, this is a ValueError.
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("A number is longer than 64 bits.")
