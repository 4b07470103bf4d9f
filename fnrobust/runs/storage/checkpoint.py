"""Checkpoints: one safetensors file that reproduces a model's logits."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from ... import __version__
from ...data import Preprocess
from ...data.labels import MAX_CLASSES
from ...errors import InputError
from ...files import atomic
from ...migrate.checkpoint import FORMAT_VERSION
from ...models import ModelSpec
from ...models.create import create_for_weights
from ...models.lora import merged
from ...models.origins import version_advice
from ...models.weights.files import (
    CHECKPOINT_KEY,
    EMA_PREFIX,
    is_checkpoint,
    read_description,
    read_safetensors,
    split_ema,
)
from ...models.weights.loading import assign
from ...models.weights.programs import refuse_program
from ...models.weights.references import FROZEN, Frozen, references_in
from ...plugins import authorise, find_trusted_file, is_factory, remember
from ...tree.types import Weights
from .remote import is_remote, joined, local_copy, local_path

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
        if ema is None:
            return self.prefer_ema and self.ema_weights is not None
        return ema

    def chosen_weights(self, ema: bool | None = None) -> Weights:
        """The averaged weights or the live ones. By default, those that did better."""
        if self.uses_ema(ema) and self.ema_weights is not None:
            return self.ema_weights
        return self.weights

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
        weights = self.chosen_weights(ema)
        fits_as_it_is = isinstance(model, nn.Module) and model.state_dict().keys() <= weights.keys()
        if self.has_adapters and not fits_as_it_is:
            weights = merged(weights)
        if isinstance(model, nn.Module):
            module = model
        else:
            spec = self._trusted_spec(trust_code) if model is None else self._spec_named(model)
            module = create_for_weights(replace(spec, lora=0), weights)
        try:
            assign(module, weights, strict_buffers=True)
        except InputError as error:
            advice = version_advice(self.spec.config if self.spec else None)
            raise InputError(f"{error}{advice}") from None
        return module.eval()

    def _spec_named(self, name: str) -> ModelSpec:
        """The spec for a model that the user names. A factory's options are for factories only."""
        spec = self.spec or ModelSpec(classes=len(self.classes))
        options = spec.options if is_factory(name) == is_factory(spec.name) else {}
        return replace(spec, name=name, options=options, sha256=None)

    def _trusted_spec(self, trust_code: bool) -> ModelSpec:
        """The recorded spec, once any code that it names may run, with that code's place now."""
        spec, location = self.spec, self.location
        if spec is None:
            raise InputError(
                "This checkpoint does not say how its model is built. Pass --model FILE.py:FACTORY."
            )
        if location is None or not is_factory(spec.name):  # With no location, the caller made it.
            return spec
        authorise(spec.name, spec.options, location, trust_code=trust_code)
        nearby = () if is_remote(location) else local_path(location).resolve().parents[:3]
        name, sha256 = find_trusted_file(
            spec.name, spec.sha256, location, nearby, trust_code=trust_code
        )
        return replace(spec, name=name, sha256=sha256)


def is_whole(path: Path) -> bool:
    """Whether a file is a checkpoint with all the bytes that its header promises."""
    try:
        return is_checkpoint(path)
    except (InputError, OSError):
        return False


def save_checkpoint(path: str | PathLike[str], checkpoint: Checkpoint) -> None:
    """Write a checkpoint. A crash or a full disk leaves the file that was there whole."""
    write_checkpoint(path, checkpoint, Frozen())


def write_checkpoint(path: str | PathLike[str], checkpoint: Checkpoint, frozen: Frozen) -> None:
    """`save_checkpoint`, less the frozen tensors that can be found elsewhere."""
    averaged = {EMA_PREFIX + name: t for name, t in (checkpoint.ema_weights or {}).items()}
    kept, references = frozen.abridged({**checkpoint.weights, **averaged})
    description = {
        "format_version": FORMAT_VERSION,
        "fnrobust": __version__,
        "spec": None if checkpoint.spec is None else asdict(checkpoint.spec),
        "preprocess": asdict(checkpoint.preprocess),
        "classes": list(checkpoint.classes),
        "prefer_ema": checkpoint.prefer_ema,
        "info": dict(checkpoint.info),
    }
    if references:
        description["references"] = asdict(references)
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
    if not is_checkpoint(path):
        raise InputError(
            f"{location} is not a checkpoint of fnrobust, or is damaged. "
            "For other weights, pass --model NAME --weights FILE."
        )
    tensors, metadata = read_safetensors(path)
    description = read_description(location, metadata)
    references = references_in(description, location)
    if references.borrowed and is_remote(location):
        run = location.rpartition("/")[0].removesuffix("/checkpoints")
        with suppress(InputError), local_copy(joined(run, FROZEN)) as frozen:
            shutil.move(frozen, path.with_name(FROZEN))
    tensors, references = references.taken_from_run(tensors, path)
    tensors = references.completed(tensors, location, source)
    try:
        return _parse(description, tensors, location)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The description in {location} is damaged: {error}") from error


def _parse(description: dict[str, Any], tensors: Weights, location: str) -> Checkpoint:
    from pydantic import TypeAdapter

    spec = description["spec"]
    if max(len(description["classes"]), spec["classes"] if spec else 0) > MAX_CLASSES:
        raise ValueError(f"it claims more than the limit of {MAX_CLASSES:,} classes")
    if spec is not None:
        if spec["channels"] > _MAX_CHANNELS:
            raise ValueError(f"it claims more than the limit of {_MAX_CHANNELS:,} channels")
        # With no digest, the spec would take that of whatever file it names.
        if is_factory(str(spec["name"])) and not spec["sha256"]:
            raise ValueError("it names a factory without its SHA-256")
    weights, ema_weights = split_ema(tensors)
    return Checkpoint(
        spec=TypeAdapter(ModelSpec | None).validate_python(spec),
        preprocess=TypeAdapter(Preprocess).validate_python(description["preprocess"]),
        classes=TypeAdapter(tuple[str, ...]).validate_python(description["classes"]),
        weights=weights,
        ema_weights=ema_weights,
        prefer_ema=bool(description["prefer_ema"]),
        info=dict(description["info"]),
        location=location,
    )
