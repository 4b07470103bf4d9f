"""From a model's name to its origin."""

import os
from pathlib import Path

from ...errors import InputError
from ...plugins import is_factory
from ..spec import SMALL_CNN
from ..weights.hub import CONFIG, Repository
from ..weights.programs import program_in, refuse_program
from ._base import Origin
from ._hugging_face import HuggingFace
from ._names import TORCHVISION
from ._python import Factory, SmallCnn
from ._shipped import LOADERS, Shipped
from ._timm import Timm
from ._torchvision import Torchvision

EXPORT_PROGRAM, EXPORT_DESCRIPTION = "model.pt2", "model.json"
"""Two of the files in a folder that `fnrobust.export` wrote."""


def parse_origin(name: str) -> Origin:
    """The origin that a name means. A name of no other form is taken for one of timm's."""
    if is_factory(name):
        return Factory(name)
    if name.lower().replace("_", "-") == SMALL_CNN:
        return SmallCnn(name)
    repository = Repository.parse(name)
    if repository is not None:
        return HuggingFace.at(repository)
    # Unlike those of `Path`, these two functions raise for no name, however odd.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isfile(path / CONFIG) and not Timm(name).exists():  # noqa: PTH113
        return HuggingFace.at(Repository(name))
    file = program_at(path)
    if file is not None and not Timm(name).exists():
        program = program_in(file)
        if program is not None and program in LOADERS:
            return Shipped(name, file, program)
        refuse_program(file)
    if path.suffix.lower() in (".onnx", ".pt2") and os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{name} is truncated or damaged: it is no whole {path.suffix} file.")
    if name.lower().startswith(TORCHVISION):
        return Torchvision(name)
    return Timm(name)


def program_at(path: Path) -> Path | None:
    """The file itself if it holds a program, or the program in the folder of an export."""
    if os.path.isfile(path / EXPORT_DESCRIPTION):  # noqa: PTH113
        path = path / EXPORT_PROGRAM
    return path if program_in(path) is not None else None
