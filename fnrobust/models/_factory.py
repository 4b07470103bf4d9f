"""A user's own model, named as FILE.py:FACTORY."""

import hashlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from torch import nn

from .._errors import InputError, unknown


def is_factory(name: str) -> bool:
    return name.lower().endswith(".py") or ".py:" in name.lower()


def pin(name: str) -> tuple[str, str]:
    """The name with an absolute path, and the SHA-256 of the file."""
    path, function = _parts(name)
    return f"{path.resolve()}:{function}", hashlib.sha256(_read(path)).hexdigest()


def run_factory(name: str, sha256: str | None) -> nn.Module:
    """Run the file, if it still has this digest, and call the function."""
    path, function = _parts(name)
    remedy = f"To use the file as it is now, pass --model FILE.py:{function}."
    if not path.is_file():
        raise InputError(f"The model was built by {path}, which is not there. {remedy}")
    source = _read(path)
    if hashlib.sha256(source).hexdigest() != sha256:
        raise InputError(f"{path} differs from the file that built the model. {remedy}")
    # Dataclasses and the compiler look a class's module up by name.
    module = ModuleType(f"fnrobust_factory_{sha256[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that it can import its neighbours.
    try:
        exec(compile(source, path, "exec"), vars(module))
        if not callable(getattr(module, function, None)):
            names = [n for n, value in vars(module).items() if callable(value)]
            raise unknown(f"function of {path.name},", function, names)
        built = getattr(module, function)()
    except InputError:
        raise
    except Exception as error:
        lines = [
            n for f, n in traceback.walk_tb(error.__traceback__) if f.f_globals is vars(module)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{name} failed{where}: {type(error).__name__}: {error}") from error
    if not isinstance(built, nn.Module):
        raise InputError(f"{name} must return an nn.Module, but gave {type(built).__name__}.")
    if any(map(nn.parameter.is_lazy, built.parameters())):
        raise InputError(f"{name} has lazy layers. Call the model once before you return it.")
    return built


def _parts(name: str) -> tuple[Path, str]:
    file, _, function = name.rpartition(":")
    if not file or not function.isidentifier():
        raise InputError(f"Name the function too, as in FILE.py:FACTORY, not just {name!r}.")
    return Path(file).expanduser(), function


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the model's file {path}: {error.strerror}.") from error
