"""`fnrobust.export`."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from .. import data, models
from ..errors import InputError, RunError, require
from ..files import atomic, check_writable, json_text, writing
from ..models.checked import FunctionModule
from ..models.logits import logits_of
from ..models.normalize import network_of
from ..models.origins import EXPORT_DESCRIPTION, EXPORT_PROGRAM, Network, Shipped, Timm
from ..models.shipped import onnx_bytes
from ..opening import Location, ModelSource, OpenedModel, Subject, find_model, open_model
from ..plugins import remember_file
from ..report.text import Line, Printed
from ..runs.storage.remote import is_remote, local_path
from ..speed.check import error_summary, is_close
from ..torch_internals.export import for_any_size
from ._export_transformers import transformers_files

FORMAT_VERSION = 1

_WEIGHTS = "weights.pt"
_ONNX = "model.onnx"
_TRANSFORMERS = "transformers"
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
        onnx: The same program as an ONNX file, if that was asked for.
    """

    program: Path
    weights: Path
    description: Path
    origin: str
    normalization: str
    any_size: bool = False
    transformers: Path | None = None
    onnx: Path | None = None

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
        if self.onnx is not None:
            yield Line(f"{str(self.onnx)!r} is the same program, from `images` to `logits`.")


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
    onnx: bool = False,
) -> Export:
    """Write a model in forms that load without fnrobust.

    The keywords that choose the model and its weights are those of `evaluate`.

    Args:
        subject: A run, its folder, a checkpoint, a model's name, a module or a function.
        out: The folder to write to. By default export/ in the run's folder, or else here.
        size: The side of the images, or their height and width. A factory, a module and a
            function need it.
        channels: Those of the images, for a model that does not say. By default 3.
        onnx: Also write model.onnx, once onnxruntime has given the model's logits with it.
    """
    if onnx:
        for package in ("onnxruntime", "onnxscript"):
            require(package, "onnx")
    source = find_model(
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
    folder = _output_folder(out, source)
    opened = _open(source, channels)
    preprocess = opened.preprocess
    if preprocess is None or preprocess.size is None:
        raise InputError("An exported program needs the size of the images. Give it with --size.")
    if channels not in (None, preprocess.channels):
        raise InputError(f"--channels is {channels}, but this model takes {preprocess.channels}.")
    shape = (preprocess.channels, *preprocess.size)
    module = _for_inference(opened)
    classifier = _with_plain_logits(module, shape)
    check_writable(folder / _WEIGHTS)

    files = {
        folder / _WEIGHTS: _serialised(torch.save, dict(network_of(module).state_dict())),
        folder / EXPORT_DESCRIPTION: _description(opened, preprocess),
    }
    for_transformers = transformers_files(module, preprocess, opened.classes)
    for name, content in for_transformers.items():
        files[folder / _TRANSFORMERS / name] = content
    try:
        program, any_size = _program(classifier, shape)
        files[folder / EXPORT_PROGRAM] = _serialised(torch.export.save, program)
    except Exception as error:
        _write_all(files)
        raise RunError(
            f"Wrote {folder / _WEIGHTS}, but torch.export cannot capture this model. "
            f"{error_summary(error)}"
        ) from error
    if onnx:
        try:
            description = files[folder / EXPORT_DESCRIPTION].decode()
            files[folder / _ONNX] = onnx_bytes(program, description, _ramp(3, *shape))
        except Exception as error:
            raise RunError(
                f"This model cannot be written as ONNX, so nothing was. {error_summary(error)}"
            ) from error
    _write_all(files)
    remember_file(files[folder / EXPORT_PROGRAM])
    return Export(
        weights=folder / _WEIGHTS,
        program=folder / EXPORT_PROGRAM,
        description=folder / EXPORT_DESCRIPTION,
        origin=f"the {opened.weights}"
        if source.checkpoint
        else f"{opened.name} ({opened.weights})",
        normalization=opened.normalization,
        any_size=any_size,
        transformers=folder / _TRANSFORMERS if for_transformers else None,
        onnx=folder / _ONNX if onnx else None,
    )


def _output_folder(out: Location | None, source: ModelSource) -> Path:
    """The folder to write to, which must hold no earlier export."""
    if out is None:
        run = source.run_folder
        out = local_path(run) / "export" if run and not is_remote(run) else "export"
    elif is_remote(str(out)):
        raise InputError(f"An export is written to a folder on this machine, and not to {out}.")
    folder = Path(out).expanduser()
    for name in (_WEIGHTS, EXPORT_PROGRAM, EXPORT_DESCRIPTION, _ONNX, _TRANSFORMERS):
        if (folder / name).exists():
            raise InputError(f"{out} already holds {name}. Delete it, or choose another --out.")
    return folder


def _open(source: ModelSource, channels: int | None) -> OpenedModel:
    origin = source.origin
    if isinstance(origin, Shipped):
        raise origin.refusal()
    if isinstance(origin, Timm) and origin.name == source.subject:
        try:
            origin.defaults()
        except InputError as error:  # A mistyped run is as likely as a mistyped model.
            raise InputError(f"There is no run or checkpoint at {origin.name}. {error}") from None
    return open_model(source, data.Preprocess(size=source.size, channels=channels or 3))


def _for_inference(opened: OpenedModel) -> nn.Module:
    """A module on the CPU, in inference mode."""
    module = opened.module
    if not isinstance(module, nn.Module):
        return FunctionModule(module)
    if opened.is_callers_own:
        module = models.copy_module(module)
    return module.cpu().eval().requires_grad_(False)


class _Logits(nn.Module):
    """Takes the N×K logits out of whatever a module returns."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return logits_of(self.model(x), x)


def _with_plain_logits(module: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    classes = models.count_outputs(module, shape)
    output = module(torch.zeros(2, *shape))
    is_plain = isinstance(output, Tensor) and output.shape == (2, classes)
    return module if is_plain else _Logits(module)


def _description(opened: OpenedModel, preprocess: data.Preprocess) -> bytes:
    facts = {
        "format_version": FORMAT_VERSION,
        "model": opened.name,
        "normalization": opened.normalization,
        "preprocessing": asdict(preprocess),
        "classes": opened.classes,
    }
    for key, value in opened.info.items():
        facts.setdefault(key, value)
    return json_text(facts).encode()


def _program(module: nn.Module, shape: tuple[int, ...]) -> tuple[ExportedProgram, bool]:
    """The program, and whether it takes other sizes of image too."""
    channels, height, width = shape
    images = _ramp(3, *shape)
    larger = _ramp(1, channels, height + _STRIDE, width + 2 * _STRIDE)
    with suppress(Exception):  # The model takes one size, or its code depends on the size.
        module(larger.clone())  # This fails far sooner than the export would.
        with for_any_size(as_if_tracing=isinstance(network_of(module), Network)):
            program = _exported(module, images, {0: Dim.DYNAMIC, 2: Dim.AUTO, 3: Dim.AUTO})
        _check_program(program, module, [images, larger])
        return program, True
    program = _exported(module, images, {0: Dim.DYNAMIC})
    _check_program(program, module, [images])
    return program, False


def _ramp(*shape: int) -> Tensor:
    return torch.linspace(0, 1, torch.Size(shape).numel()).view(shape)


def _exported(module: nn.Module, images: Tensor, free_axes: dict[int, Any]) -> ExportedProgram:
    """It is traced on two of the images, so that all of them test another batch size."""
    return torch.export.export(module, (images[:2].clone(),), dynamic_shapes=[free_axes])


def _check_program(program: ExportedProgram, module: nn.Module, batches: list[Tensor]) -> None:
    for x in batches:
        if not is_close(program.module()(x.clone()), module(x.clone()), 1e-3, slack=1e-3):
            raise ValueError("The program's logits differ from the model's.")


def _serialised(save: Callable[[Any, Any], None], content: object) -> bytes:
    """In memory first, since torch's writer turns a full disk into an obscure error."""
    file = io.BytesIO()
    save(content, file)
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
            if path.parent.name == _TRANSFORMERS:
                with suppress(OSError):
                    path.parent.rmdir()
        raise
