"""Finding and calling a factory. Whoever calls these has settled that the user means it."""

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import InputError, unknown
from ..files import short_digest

_IN_MODULE = re.compile(r"(?!(hf|hf_hub|timm):)[^\W\d][\w.]*:[^\W\d]\w*", re.IGNORECASE)
"""package.module:FACTORY, unless the part before the colon is the prefix of a hub."""

_loaded: set[str] = set()
"""The absolute names of the factories that this process has loaded."""


def is_factory(name: object) -> bool:
    """Whether a name selects the user's own code. This reads and imports nothing."""
    return isinstance(name, str) and (_in_file(name) or bool(_IN_MODULE.fullmatch(name)))


def file_of(name: str) -> Path | None:
    """The file in FILE.py:FACTORY, or None for a module. This reads and imports nothing."""
    return Path(_parts(name)[0]).expanduser() if _in_file(name) else None


def absolute(name: str) -> str:
    """The name as it is stored, which means the same from any working directory."""
    path = file_of(name)
    return name if path is None else f"{path.resolve()}:{_parts(name)[1]}"


def pin(name: str) -> tuple[str, str]:
    """The name as it is stored, and the SHA-256 of the file that holds the factory.

    Finding a module imports the packages that it lies in.
    """
    return absolute(name), hashlib.sha256(_read(_source_file(name))).hexdigest()


def call_factory(
    name: str, *args: Any, options: Mapping[str, Any] | None = None, fresh: bool = False
) -> Any:
    """Call `FACTORY(*args, **options)`. Any failure becomes an InputError with its line."""
    factory = load_factory(name, fresh=fresh)
    with _explained(name, _source_file(name)):
        return factory(*args, **(options or {}))


def load_factory(name: str, *, fresh: bool = False) -> Callable[..., Any]:
    """The function itself.

    A file is run once for as long as its content stays the same, so that the parts which it
    defines share their classes.

    Args:
        fresh: Run the file again, so that nothing is shared with earlier calls.
    """
    holder, function = _parts(name)
    path, file = file_of(name), _source_file(name)
    with _explained(name, file):
        module = _run_file(file, fresh) if path else importlib.import_module(holder)
    factory = getattr(module, function, None)
    if not callable(factory):
        names = [n for n, value in vars(module).items() if callable(value)]
        raise unknown(f"function of {path.name if path else holder},", function, names)
    _loaded.add(absolute(name))
    return factory


def was_loaded(name: str) -> bool:
    """Whether this process has loaded the factory, which it does only if the user means it."""
    return absolute(name) in _loaded


def _source_file(name: str) -> Path:
    """The file that holds the factory."""
    path = file_of(name)
    return path.resolve() if path else _module_file(name)


def _in_file(name: str) -> bool:
    return name.lower().endswith(".py") or ".py:" in name.lower()


def _parts(name: str) -> tuple[str, str]:
    """The file or module, and the name of the function."""
    holder, _, function = name.rpartition(":")
    if not holder or not function.isidentifier():
        raise InputError(f"Name the function too, as in FILE.py:FACTORY, not just {name!r}.")
    return holder, function


def _module_file(name: str) -> Path:
    holder = _parts(name)[0]
    with _explained(name, None):
        spec = importlib.util.find_spec(holder)
    if spec is None or not spec.has_location:
        raise InputError(
            f"Python finds no file for the module {holder}, which {name} names. Install it, or "
            "name its file as FILE.py:FACTORY."
        )
    return Path(str(spec.origin))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _run_file(path: Path, fresh: bool) -> ModuleType:
    source = _read(path)
    key = f"fnrobust_factory_{short_digest(bytes(path) + source, 16)}"
    if fresh:
        key += "_fresh"
    elif key in sys.modules:
        return sys.modules[key]
    # Dataclasses and the compiler look a class's module up by name.
    module = sys.modules[key] = ModuleType(key)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that it can import its neighbours.
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[key]
        raise
    return module


@contextmanager
def _explained(name: str, file: Path | None) -> Iterator[None]:
    """Turn a failure of the user's code into a message with its line in `file`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(file)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{name} failed{where}: {type(error).__name__}: {error}") from error
