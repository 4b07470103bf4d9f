"""torch.compile as this library calls it, and the tools that it needs."""

import importlib.util
import os
import shutil
import sys
import sysconfig
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F, backend: str = "inductor", *, dynamic: bool | None = False) -> F:
    """`function`, compiled, by default for fixed shapes, with a cache of its own.

    The compiler counts recompilations for each code object, and falls back to eager after
    eight. Without a new code object, all the models of a process would share that allowance.
    """

    def region(*args: Any) -> Any:
        return function(*args)

    code = region.__code__.replace()
    fresh = types.FunctionType(code, globals(), closure=region.__closure__)
    options = None
    if backend == "inductor":
        from ..torch_internals import inductor  # Importing the compiler takes seconds.

        options = inductor.options()
    return torch.compile(fresh, dynamic=dynamic, backend=backend, options=options)  # type: ignore[return-value]


def cannot_compile(device: torch.device) -> str | None:
    """What inductor lacks to build code for `device`, with the remedy, or None if nothing.

    This only looks for the tools, so it is quick, and a build can still fail.
    """
    if cpp_compiler() is None:
        return "Compiling needs a C++ compiler. Install g++, or name another in the variable CXX."
    if python_headers() is None:
        return (
            "Compiling needs Python's headers, but there is no Python.h. Install them: on Debian "
            "and Ubuntu, the package is python3-dev."
        )
    return _triton_lacks(device) if device.type == "cuda" else None


def cpp_compiler() -> str | None:
    """The C++ compiler that inductor would call."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


def python_headers() -> str | None:
    """The folder of Python.h. Inductor's CPU kernels and Triton's launchers both include it."""
    folders = [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")]
    return next((each for each in folders if each and Path(each, "Python.h").is_file()), None)


def _triton_lacks(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Compiling for a GPU needs Triton. Install the version that came with this torch."
    c_compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(name) for name in c_compilers):
        return "Triton needs a C compiler. Install gcc, or name another in the variable CC."
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 7:
        return (
            f"Compiling needs a GPU of compute capability 7.0 or more, but the {gpu.name} has "
            f"{gpu.major}.{gpu.minor}."
        )
    return None
