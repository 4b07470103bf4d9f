"""Building, caching and calling C++ kernels. Those of one folder make one library."""

import ctypes
import logging
import platform
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ....errors import first_line
from ....files import cache_folder, short_digest
from ....torch_internals.hardware import cpu_has_vnni
from ...compile import cpp_compiler
from ._allocator import keep_freed_memory

log = logging.getLogger("fnrobust")

CONVOLUTIONS = Path(__file__).parent
"""The folder of the kernels for convolutional networks."""

_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fopenmp", "-fPIC")
_AVX512 = ("-DLANES=16", "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma")
VARIANTS = {
    "AVX-512 VNNI": (*_AVX512, "-mavx512vnni"),
    "AVX-512": _AVX512,
    "AVX2": ("-DLANES=8", "-mavx2", "-mfma"),
    "portable": ("-DLANES=4",),
}
"""Each names its instructions, so processors that share a cache never get each other's build."""


def variant() -> str:
    """The widest instructions that torch itself uses here."""
    names = {"AVX512": "AVX-512 VNNI" if cpu_has_vnni() else "AVX-512", "AVX2": "AVX2"}
    return names.get(torch.backends.cpu.get_cpu_capability(), "portable")


@cache
def library(sources: Path) -> ctypes.CDLL | None:
    """The kernels for this processor, built on first use. None if they cannot be."""
    compiler = cpp_compiler()
    if compiler is None:
        return None
    try:
        kernels = load(compiler, VARIANTS[variant()], sources)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = first_line(getattr(error, "stderr", None) or str(error))
        log.warning("The tuned kernels could not be built, so torch's are used: %s", reason)
        return None
    keep_freed_memory()
    return kernels


def describe() -> str | None:
    """The kernels for convolutional networks in words, or None if there are none."""
    return None if library(CONVOLUTIONS) is None else f"tuned convolutions (Winograd, {variant()})"


def load(compiler: str, flags: tuple[str, ...], sources: Path = CONVOLUTIONS) -> ctypes.CDLL:
    """A build from the cache, or else a new one, which is cached if the folder can be written.

    A file's name holds digests of what it was built from and of its own bytes. So one that is
    damaged or half written is never loaded, and processes that build at once need no lock.
    """
    files = sorted({*sources.glob("*.cpp"), *sources.glob("*.h"), CONVOLUTIONS / "vector.h"})
    version = subprocess.run([compiler, "--version"], capture_output=True, check=True).stdout
    facts = repr((version, _FLAGS, flags, platform.machine(), platform.libc_ver())).encode()
    name = _digest(b"".join([facts, *(path.read_bytes() for path in files)]))
    folder = cache_folder() / "kernels"
    with suppress(OSError):
        for path in folder.glob(f"{name}-*.so"):
            if path.stem == f"{name}-{_digest(path.read_bytes())}":
                return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory() as scratch:
        built = _build([compiler, *_FLAGS, *flags], files, Path(scratch))
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            # Writing to the final name would change a file that another process has mapped.
            partial = folder / f".{platform.node()}-{Path(scratch).name}"
            shutil.copy(built, partial)
            partial.replace(folder / f"{name}-{_digest(built.read_bytes())}.so")
        return ctypes.CDLL(str(built))


def _build(command: list[str], sources: list[Path], folder: Path) -> Path:
    def run(output: Path, *given: str | Path) -> Path:
        subprocess.run([*command, *given, "-o", output], capture_output=True, text=True, check=True)
        return output

    units = [path for path in sources if path.suffix == ".cpp"]
    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(lambda unit: run(folder / f"{unit.stem}.o", "-c", unit), units))
    return run(folder / "kernels.so", "-shared", *objects)


def call(name: str, *arguments: Tensor | float | None, sources: Path = CONVOLUTIONS) -> bool:
    """Run a kernel on torch's threads. The caller answers for each tensor's type and layout.

    Returns:
        True if the kernel met values for which its result must not be used.
    """
    kernel = getattr(library(sources), name)
    kernel.restype = ctypes.c_int64
    values = [_for_c(each) for each in (*arguments, torch.get_num_threads())]
    needed = kernel(*values, None)  # With no scratch memory, it only says how many floats it needs.
    scratch = torch.empty(needed + 1, dtype=torch.float32, device="cpu")
    return bool(kernel(*values, _for_c(scratch)))


def _for_c(value: Tensor | float | None) -> object:
    if value is None:
        return None
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return ctypes.c_void_p(value.data_ptr())


def _digest(content: bytes) -> str:
    return short_digest(content, 16)
