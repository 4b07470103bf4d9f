"""Checkpoints: one safetensors file that reproduces a model's logits."""

import json
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from ... import __version__
from ...data import Preprocess
from ...data.labels import MAX_CLASSES
from ...errors import InputError, check_format
from ...files import atomic
from ...models import ModelSpec, create_model
from ...models.lora import merged
from ...models.published.hub import is_hub
from ...models.published.transformers import version_advice
from ...models.weights.files import (
    CHECKPOINT_KEY,
    EMA_PREFIX,
    is_safetensors,
    read_description,
    read_safetensors,
    split_ema,
)
from ...models.weights.loading import assign
from ...models.weights.programs import refuse_program
from ...models.weights.references import FROZEN, Frozen, references_in
from ...plugins import is_factory, remember
from ...tree.types import Weights
from ..trust import trusted_spec
from .remote import is_remote, joined, local_copy

FORMAT_VERSION = 3
"""The second added references, adapters and `hf:` models, and a file with none of them is of the
first. The third adds `lora_on` and `files` to the spec."""

_MAX_CHANNELS = 4096


@dataclass(frozen=True)
class Checkpoint:
    """A model with all that is needed to use it.

    Attributes:
        spec: How to build it. None for a module that was handed to the loop as it is.
        preprocess: How images are prepared for evaluation.
        classes: The name of each output.
        weights: `{**params, **buffers}` of `functional(module)`.
        prefer_ema: Whether the averaged weights did better on held-out data.
        info: Anything JSON can hold. Runs record `threat` (`norm` and `eps`), `data`, `epoch`
            and `metrics`, and `lora` if they gave the model adapters.
        location: The path or URL that it was read from, if it was.
    """

    spec: ModelSpec | None
    preprocess: Preprocess
    classes: Sequence[str]
    weights: Weights
    ema_weights: Weights | None = None
    prefer_ema: bool = False
    info: Mapping[str, Any] = field(default_factory=dict)
    location: str | None = field(default=None, compare=False, kw_only=True)

    def uses_ema(self, ema: bool | None = None) -> bool:
        """Whether `module(ema=ema)` holds the averaged weights."""
        if ema and self.ema_weights is None:
            raise InputError("This checkpoint has no averaged (EMA) weights.")
        return self.prefer_ema and self.ema_weights is not None if ema is None else ema

    @property
    def has_adapters(self) -> bool:
        """Whether its weights hold LoRA's adapters, which `module` merges."""
        return bool(self.spec.lora if self.spec else self.info.get("lora"))

    def module(
        self,
        *,
        ema: bool | None = None,
        model: str | nn.Module | None = None,
        trust_code: bool = False,
    ) -> nn.Module:
        """The model with its weights, in inference mode. LoRA's adapters are merged into them.

        A factory that the checkpoint names is run only if you trained with it yourself, and its
        file is unchanged.

        Args:
            ema: Take the averaged weights, or the live ones. By default, those that did better.
            model: A name or FILE.py:FACTORY to build in place of the recorded one, or a module
                to load the weights into.
            trust_code: Run the factory that the checkpoint names, whoever wrote it and even if
                it has changed.
        """
        weights = self.ema_weights if self.uses_ema(ema) else self.weights
        weights = weights or {}
        keeps = isinstance(model, nn.Module) and model.state_dict().keys() <= weights.keys()
        if self.has_adapters and not keeps:
            weights = merged(weights)
        if isinstance(model, nn.Module):
            module = model
        elif model is not None:
            base = self.spec or ModelSpec(classes=len(self.classes))
            options = base.options if is_factory(model) == is_factory(base.name) else {}
            module = _built(replace(base, name=model, options=options, sha256=None), weights)
        elif self.spec is not None:
            spec = self.spec
            if self.location is not None:
                spec = trusted_spec(spec, self.location, trust_code=trust_code)
            module = _built(spec, weights)
        else:
            raise InputError(
                "This checkpoint does not say how its model is built. Pass --model FILE.py:FACTORY."
            )
        try:
            assign(module, weights, strict_buffers=True)
        except InputError as error:
            advice = version_advice(self.spec.config if self.spec else None)
            raise InputError(f"{error}{advice}") from None
        return module.eval()


def _built(spec: ModelSpec, weights: Weights) -> nn.Module:
    """The model of a spec, which is refused as soon as it is far larger than its weights."""
    spec = replace(spec, lora=0)
    if is_factory(spec.name):
        return create_model(spec, seed=0)
    damaged = InputError(
        f"The weights do not fit the model. The checkpoint describes a {spec.name} with "
        f"{spec.classes:,} classes that is far larger than the tensors which it holds."
    )
    if spec.classes > max((side for t in weights.values() for side in t.shape), default=0):
        raise damaged
    # Constructors replace some layers as they go, so they may register more than they keep.
    tensors, values = 8 * len(weights) + 1000, 4 * sum(map(Tensor.numel, weights.values())) + 2**23
    with _budget(tensors, values, damaged):
        return create_model(spec, seed=0)


@contextmanager
def _budget(tensors: int, values: int, error: Exception) -> Iterator[None]:
    """Raise once this thread has made more parameters. Layers fill theirs in only afterwards."""
    thread = threading.get_ident()

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal tensors, values
        if threading.get_ident() == thread and not nn.parameter.is_lazy(parameter):
            tensors, values = tensors - 1, values - parameter.numel()
            if min(tensors, values) < 0:
                raise error

    with hooks.register_module_parameter_registration_hook(count):
        yield


def is_whole(path: Path) -> bool:
    """Whether a file is a checkpoint with all the bytes that its header promises."""
    try:
        with safe_open(path, "pt") as file:
            return CHECKPOINT_KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def save_checkpoint(path: str | PathLike[str], checkpoint: Checkpoint) -> None:
    """Write a checkpoint. A crash or a full disk leaves the file that was there whole."""
    write_checkpoint(path, checkpoint, Frozen())


def write_checkpoint(path: str | PathLike[str], checkpoint: Checkpoint, frozen: Frozen) -> None:
    """`save_checkpoint`, less the frozen tensors that can be found elsewhere."""
    averaged = {EMA_PREFIX + name: t for name, t in (checkpoint.ema_weights or {}).items()}
    kept, references = frozen.abridged({**checkpoint.weights, **averaged})
    spec = checkpoint.spec
    is_plain = not (references or checkpoint.has_adapters or (spec and is_hub(spec.name)))
    description = {
        "format_version": 1 if is_plain else FORMAT_VERSION,
        **({"references": asdict(references)} if references else {}),
        "fnrobust": __version__,
        "spec": None if checkpoint.spec is None else asdict(checkpoint.spec),
        "preprocess": asdict(checkpoint.preprocess),
        "classes": list(checkpoint.classes),
        "prefer_ema": checkpoint.prefer_ema,
        "info": dict(checkpoint.info),
    }
    if checkpoint.spec is not None and is_factory(checkpoint.spec.name):
        description["folder_inode"] = Path(path).parent.stat().st_ino  # A copy has another.
    # The format refuses tensors that share memory or are channels-last.
    tensors = {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, t in kept.items()
    }
    content = save(tensors, {CHECKPOINT_KEY: json.dumps(description)})
    with atomic(Path(path)) as partial:
        partial.write_bytes(content)
    if checkpoint.spec is not None:
        remember(checkpoint.spec.name, checkpoint.spec.options)


def load_checkpoint(location: str | PathLike[str], *, source: str | None = None) -> Checkpoint:
    """Read a checkpoint from a path or an fsspec URL. This builds nothing and runs no code.

    Frozen tensors that it leaves out are read from its run's frozen.safetensors. Without that
    file they are read from their published model, which may be a download.

    Args:
        source: Where that model is now, as `hf:OWNER/NAME` or `hf:FOLDER`, if it has moved.
    """
    with local_copy(location) as path:
        return read_checkpoint(path, str(location), source)


def read_checkpoint(path: Path, location: str, source: str | None) -> Checkpoint:
    """`load_checkpoint`, from the `local_copy` of `location`."""
    refuse_program(path, location)
    tensors, metadata = read_safetensors(path) if is_safetensors(path) else ({}, {})
    if CHECKPOINT_KEY not in metadata:
        raise InputError(
            f"{location} is not a checkpoint of fnrobust, or is damaged. "
            "For other weights, pass --model NAME --weights FILE."
        )
    saved = read_description(path, metadata)
    check_format(location, saved.get("format_version"), FORMAT_VERSION)
    references = references_in(saved, location)
    if references.borrowed and is_remote(location):
        run = location.rpartition("/")[0].removesuffix("/checkpoints")
        with suppress(InputError), local_copy(joined(run, FROZEN)) as frozen:
            shutil.move(frozen, path.with_name(FROZEN))
    tensors, references = references.taken_from_run(tensors, path)
    tensors = references.completed(tensors, location, source)
    try:
        return replace(_parse(saved, tensors), location=location)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The description in {location} is damaged: {error}") from error


def _parse(saved: dict[str, Any], tensors: Weights) -> Checkpoint:
    from pydantic import TypeAdapter

    spec = saved["spec"]
    # With no digest, the spec would take that of whatever file it names.
    if spec is not None and is_factory(str(spec["name"])) and not spec["sha256"]:
        raise ValueError("it names a factory without its SHA-256")
    if max(len(saved["classes"]), spec["classes"] if spec else 0) > MAX_CLASSES:
        raise ValueError(f"it claims more than the limit of {MAX_CLASSES:,} classes")
    if spec is not None and spec["channels"] > _MAX_CHANNELS:
        raise ValueError(f"it claims more than the limit of {_MAX_CHANNELS:,} channels")
    if spec is not None and spec.get("lora") and saved["format_version"] < 3:
        spec = {**spec, "lora_on": "calls"}
    return Checkpoint(
        TypeAdapter(ModelSpec | None).validate_python(spec),
        TypeAdapter(Preprocess).validate_python(saved["preprocess"]),
        TypeAdapter(tuple[str, ...]).validate_python(saved["classes"]),
        *split_ema(tensors),
        prefer_ema=bool(saved["prefer_ema"]),
        info=dict(saved["info"]),
    )
