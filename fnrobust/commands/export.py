"""`fnrobust.export`."""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from .. import data, models
from ..errors import InputError, RunError
from ..files import atomic, check_writable, writing
from ..models.create import full_name
from ..models.logits import logits_of
from ..models.normalize import network_of
from ..models.published.hub import is_hub
from ..models.published.transformers import Network
from ..report.text import Line, Printed
from ..runs.storage.remote import is_remote, local_path
from ..torch_internals.export import for_any_size
from ._foreign import foreign
from ._library_folder import FOLDER, library_files
from ._subject import (
    DESCRIPTION,
    PROGRAM,
    Choice,
    Location,
    Opened,
    Subject,
    choice_of,
    copy_of,
    from_checkpoint,
    saved_checkpoint,
)

FORMAT_VERSION = 1

_FILES = ("weights.pt", PROGRAM, DESCRIPTION)
_STRIDE = 32  # That of most networks, which may need sides that it divides.


@dataclass(frozen=True, kw_only=True)
class Export(Printed):
    """The files that `fnrobust.export` wrote.

    Attributes:
        program: A torch.export program from images in [0, 1] to logits, for any batch size.
        weights: The network's state dictionary, without the normalisation.
        description: A JSON file with the normalisation, the preprocessing and the classes.
        origin: Which weights these are, in words.
        normalization: What the program puts in front of the network.
        any_size: Whether the program takes other sizes of image too, as its model does.
        transformers: For an `hf:` model, a folder that this library's `from_pretrained` loads.
    """

    program: Path
    weights: Path
    description: Path
    origin: str
    normalization: str
    any_size: bool = False
    transformers: Path | None = None

    def _lines(self) -> Iterator[Line]:
        yield Line(f"Exported {self.origin}.")
        yield Line(
            f"torch.export.load({str(self.program)!r}).module() takes images in [0, 1], of "
            f"{'this size and others' if self.any_size else 'this size only'}. It is in inference "
            "mode already, and .eval() raises."
        )
        yield Line(
            f"torch.load({str(self.weights)!r}) lacks the normalisation, which is "
            f"{self.normalization}."
        )
        if self.transformers is not None:
            yield Line(f"transformers loads {str(self.transformers)!r} with from_pretrained.")


def export(
    subject: Subject | None = None,
    out: Location | None = None,
    *,
    model: str | Callable[..., Any] | None = None,
    weights: Location | None = None,
    checkpoint: str | None = None,
    ema: bool | None = None,
    classes: Location | Sequence[str] | None = None,
    normalization: str | None = None,
    option: Mapping[str, Any] | Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    trust_code: bool = False,
) -> Export:
    """Write a model in forms that load without fnrobust.

    The keywords that choose the model and its weights are those of `evaluate`.

    Args:
        subject: A run, its folder, a checkpoint, a model's name, a module or a function.
        out: The folder to write to. By default export/ in the run's folder, or else here.
        size: The side of the images, or their height and width. A factory, a module and a
            function need it.
        channels: Those of the images, for a model that does not say. By default 3.
    """
    choice = choice_of(
        subject,
        model=model,
        weights=weights,
        checkpoint=checkpoint,
        ema=ema,
        classes=classes,
        size=size,
        normalization=normalization,
        option=option,
        trust_code=trust_code,
    )
    saved = saved_checkpoint(choice)
    if out is None:
        run = saved.folder if saved else None
        out = local_path(run) / "export" if run and not is_remote(run) else "export"
    elif is_remote(str(out)):
        raise InputError(f"An export is written to a folder on this machine, and not to {out}.")
    paths = [Path(out).expanduser() / name for name in _FILES]
    folder = paths[0].with_name(FOLDER)
    if taken := [path.name for path in (*paths, folder) if path.exists()]:
        raise InputError(f"{out} already holds {taken[0]}. Delete it, or choose another --out.")
    opened = from_checkpoint(choice, saved) if saved else _foreign(choice, channels)
    if (preprocess := opened.preprocess) is None or preprocess.size is None:
        raise InputError("An exported program needs the size of the images. Give it with --size.")
    if channels not in (None, preprocess.channels):
        raise InputError(f"--channels is {channels}, but this model takes {preprocess.channels}.")
    module = _for_export(opened, (preprocess.channels, *preprocess.size))
    check_writable(paths[0])
    facts = {
        "format_version": FORMAT_VERSION,
        "model": opened.name,
        "normalization": opened.normalization,
        "preprocessing": asdict(preprocess),
        "classes": opened.classes,
    }
    facts.update({key: value for key, value in opened.info.items() if key not in facts})
    network = module.model if isinstance(module, _Logits) else module
    state = network_of(network).state_dict() if isinstance(network, nn.Module) else {}
    files = {
        paths[0]: _serialised(torch.save, dict(state)),
        paths[2]: (json.dumps(facts, indent=1, ensure_ascii=False) + "\n").encode(),
    }
    if from_hub := isinstance(network_of(module), Network):
        stored = library_files(module, preprocess, opened.classes)
        files.update({folder / name: content for name, content in stored.items()})
    try:
        program, any_size = _program(module, (preprocess.channels, *preprocess.size))
        files[paths[1]] = _serialised(torch.export.save, program)
    except Exception as error:
        _write_all(files)
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise RunError(
            f"Wrote {paths[0]}, but torch.export cannot capture this model. {cause}"
        ) from error
    _write_all(files)
    return Export(
        weights=paths[0],
        program=paths[1],
        description=paths[2],
        origin=f"the {opened.weights}" if saved else f"{opened.name} ({opened.weights})",
        normalization=opened.normalization,
        any_size=any_size,
        transformers=folder if from_hub else None,
    )


def _foreign(choice: Choice, channels: int | None) -> Opened:
    if choice.model is None and choice.target is not None and not is_hub(full_name(choice.target)):
        try:
            models.model_defaults(str(choice.target))
        except InputError as error:
            raise InputError(f"There is no run or checkpoint at {choice.target}. {error}") from None
    return foreign(choice, data.Preprocess(size=choice.size, channels=channels or 3))


class _Logits(nn.Module):
    """A function, or a module whose output holds its logits in another form."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return logits_of(self.model(x), x)


def _for_export(opened: Opened, shape: tuple[int, ...]) -> nn.Module:
    """A module on the CPU, in inference mode, that gives plain logits."""
    module = opened.module
    if not isinstance(module, nn.Module):
        models.count_outputs(_Logits(module), shape)
        return _Logits(module)
    module = (copy_of(module) if opened.borrowed else module).cpu().eval().requires_grad_(False)
    classes = models.count_outputs(module, shape)
    output = module(torch.zeros(2, *shape))
    return (
        module if isinstance(output, Tensor) and output.shape == (2, classes) else _Logits(module)
    )


def _program(module: nn.Module, shape: tuple[int, ...]) -> tuple[ExportedProgram, bool]:
    """The program, and whether it takes other sizes. It is checked against the module."""

    def case(count: int, *shape: int) -> tuple[Tensor, Tensor]:
        x = torch.linspace(0, 1, count * torch.Size(shape).numel()).view(count, *shape)
        return x, module(x.clone())

    def captured(axes: dict[int, Any], *cases: tuple[Tensor, Tensor]) -> ExportedProgram:
        example = cases[0][0][:2].clone()
        program = torch.export.export(module, (example,), dynamic_shapes=[{0: Dim.DYNAMIC, **axes}])
        for x, logits in cases:
            torch.testing.assert_close(program.module()(x.clone()), logits, rtol=1e-3, atol=1e-3)
        return program

    own = case(3, *shape)
    with suppress(Exception):  # The model takes one size, or its code depends on the size.
        other = case(1, shape[0], shape[1] + _STRIDE, shape[2] + 2 * _STRIDE)
        with for_any_size(as_if_tracing=isinstance(network_of(module), Network)):
            return captured({2: Dim.AUTO, 3: Dim.AUTO}, own, other), True
    return captured({}, own), False


def _serialised(save: Callable[[Any, Any], None], content: object) -> bytes:
    """In memory first, since torch's writer turns a full disk into an obscure error."""
    save(content, file := io.BytesIO())
    return file.getvalue()


def _write_all(files: Mapping[Path, bytes]) -> None:
    """Write all the files or none, so that the same call can be repeated."""
    try:
        for path, content in files.items():
            with writing(path), atomic(path) as partial:
                path.parent.mkdir(exist_ok=True)
                partial.write_bytes(content)
    except BaseException:
        for path in files:
            path.unlink(missing_ok=True)
            if path.parent.name == FOLDER:
                with suppress(OSError):
                    path.parent.rmdir()
        raise
