"""The image classifiers and encoders of the transformers library.

The library is given only a configuration and tensors, and never a name to look up. So nothing
that a repository or a checkpoint says can make it fetch or run code.
"""

import copy
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import InputError, check_range, require, unknown
from ..spec import ModelSpec
from ..weights.loading import _some
from . import hub
from .libraries import ModelDefaults
from .processors import following

RESIZE = "resize"
"""The option that makes the model itself bring its input to this side."""

PROCESSOR = "preprocessor_config.json"

# These name code or kernels to fetch, or change what the model returns.
_DROPPED = re.compile(
    r"_.*|.*_implementation|auto_map|custom_pipelines|(fusion|kernel|distributed)_config|"
    r"transformers_weights|(torch_)?dtype|return_dict|torchscript|output_(attentions|hidden_states)|"
    r"id2label|label2id|num_labels"
)
_UNSUPPORTED = ("quantization_config", "backbone", "backbone_config")
_MAE = "vit_mae"
_TWO_TOWERS = ("clip", "siglip")
_MAY_BE_NEW = re.compile(r"classifier|pooler\.dense|mask_token|num_batches_tracked")
_MAX_RESIZE = 2048
_MOST_LABELS = 100_000


class Network(nn.Module):
    """A model of the library, from normalised images to logits. An encoder gets a linear head."""

    def __init__(self, net: Any, spec: ModelSpec) -> None:
        super().__init__()
        self.net, self.resize = net, spec.options.get(RESIZE) or None
        self.channels = getattr(net.config, "num_channels", 3)
        adapts = "interpolate_pos_encoding" in inspect.signature(net.forward).parameters
        self.keywords = {"interpolate_pos_encoding": True} if adapts else {}
        # A dense pooler belongs to the pretraining of text models, and is often left untrained.
        self.pools = not hasattr(getattr(net, "pooler", None), "dense")
        self.keeps_patches = net.config.model_type == _MAE and net.config.mask_ratio == 0
        self.classifier: nn.Module | None = None
        if not _classifies(type(net).__name__):
            with torch.no_grad():
                width = self.eval().embed(torch.zeros(1, spec.channels, *spec.size)).shape[1]
            self.classifier = nn.Linear(width, spec.classes)
            nn.init.normal_(self.classifier.weight, std=0.01)
            nn.init.zeros_(self.classifier.bias)
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        return self._output(x).logits if self.classifier is None else self.classifier(self.embed(x))

    def embed(self, x: Tensor) -> Tensor:
        """CLIP's projected embedding, the pooled output, or else the first token."""
        output = self._output(x)
        for name in ("image_embeds", "pooler_output") if self.pools else ():
            if (found := getattr(output, name, None)) is not None:
                return found.flatten(1)
        hidden = output.last_hidden_state
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))

    def get_classifier(self) -> tuple[nn.Module, ...]:
        return tuple(layer for name, layer in self.named_modules() if name.endswith("classifier"))

    def _output(self, x: Tensor) -> Any:
        if self.resize:
            x = F.interpolate(x, (self.resize, self.resize), mode="bilinear")
        x = x.expand(-1, self.channels, -1, -1) if x.shape[1] == 1 else x
        if self.keeps_patches:
            return self.net(pixel_values=x, noise=self._patch_order(x), **self.keywords)
        return self.net(pixel_values=x, **self.keywords)

    def _patch_order(self, x: Tensor) -> Tensor:
        """MAE sorts its patches by random numbers, even if it drops none. These keep the order."""
        height, width = self.net.embeddings.patch_embeddings.patch_size
        patches = (x.shape[2] // height) * (x.shape[3] // width)
        return torch.arange(patches, device=x.device).expand(x.shape[0], -1)


def config_of(name: str) -> dict[str, Any]:
    """The configuration to store, so that a checkpoint can be rebuilt without its source."""
    settings = _plain(hub.table_in(hub.file_of(name, hub.CONFIG)))
    _architecture(name, settings)
    if settings["model_type"] == _MAE:
        settings["mask_ratio"] = 0.0  # It is for pretraining, but would act in inference too.
    return {**settings, "transformers_version": _library().__version__}


def labels_of(name: str) -> tuple[str, ...]:
    """The name of each of a classifier's outputs. An encoder has none."""
    settings = hub.table_in(hub.file_of(name, hub.CONFIG))
    if not _classifies(settings.get("architectures")):
        return ()
    labels = settings.get("id2label")
    if not labels:
        count = settings.get("num_labels", 2)  # The library's default is not saved.
        if not isinstance(count, int) or not 0 <= count <= _MOST_LABELS:
            raise InputError(f"num_labels in {hub.CONFIG} of {name} is {count!r}.")
        return tuple(f"LABEL_{i}" for i in range(count))
    if not isinstance(labels, dict) or labels.keys() != set(map(str, range(len(labels)))):
        raise InputError(f"The labels in {hub.CONFIG} of {name} are not numbered from 0.")
    return tuple(str(labels[str(i)]) for i in range(len(labels)))


def defaults(name: str) -> ModelDefaults:
    """What the model's image processor does, or what its configuration says if it has none."""
    settings, classes = config_of(name), len(labels_of(name))
    vision = settings.get("vision_config") or settings
    channels = 1 if vision.get("num_channels") == 1 else 3
    side = vision["image_size"] if isinstance(vision.get("image_size"), int) else 224
    bare = ModelDefaults(classes, channels, (side, side), 1.0, "bilinear", None, None)
    try:
        folder = hub.first_of(name, PROCESSOR, "processor_config.json").parent
    except InputError:
        if hub.folder_of(name) is None:
            raise
        return bare._replace(knows_normalization=False)
    with _quietly():
        try:
            processor = _library().AutoImageProcessor.from_pretrained(
                folder, trust_remote_code=False, use_fast=False
            )
            return following(processor, bare)
        except Exception as error:
            raise InputError(f"Cannot use the image processor of {name}: {error}") from error


def build(spec: ModelSpec, *, pretrained: bool) -> Network:
    options = {name: value for name, value in spec.options.items() if name != RESIZE}
    if not isinstance(side := spec.options.get(RESIZE, 0), int):
        raise InputError(f"The option {RESIZE} is the side of the images, but is {side!r}.")
    check_range(f"The option {RESIZE}", side, at_least=0, at_most=_MAX_RESIZE)
    settings = spec.config or config_of(spec.name)
    kind, config = _architecture(spec.name, settings)
    known = _plain(config.to_dict()).keys() - {"architectures", "model_type", *_UNSUPPORTED}
    for name, value in options.items():
        if name not in known:
            raise unknown(f"option of {spec.name},", name, [RESIZE, *known])
        setattr(config, name, _plain(value))
    config.num_labels = spec.classes
    with _quietly():
        net = _loaded(spec.name, kind, config) if pretrained else kind(config)
    # Loading makes fixed parameters trainable, such as MAE's positions. A resumed run must agree.
    for parameter in net.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    try:
        return Network(net, spec)
    except RuntimeError as error:  # The first pass failed, as it does on too small an image.
        raise ValueError(error) from error


def save(
    network: Network, folder: Path, classes: Sequence[str] | None, processor: Mapping[str, Any]
) -> None:
    """Write the classifier, or the encoder without our head, as the library stores its own."""
    net = network.net
    if network.classifier is None and classes:
        net.config.id2label = dict(enumerate(classes))
        net.config.label2id = {name: i for i, name in enumerate(classes)}
    with _quietly():
        net.save_pretrained(folder)
    (folder / PROCESSOR).write_text(json.dumps(processor, indent=2) + "\n", "utf-8")


def version_advice(settings: Mapping[str, Any] | None) -> str:
    """What to add when stored weights do not fit. The library renames layers now and then."""
    then = (settings or {}).get("transformers_version")
    if then is None or then == (now := _library().__version__):
        return ""
    return f" They were saved with transformers {then}, and this is {now}. Install that version."


def _library() -> Any:
    return require("transformers", "transformers")


def _classifies(architectures: object) -> bool:
    return "ForImageClassification" in str(architectures)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _plain(v) for k, v in value.items() if not _DROPPED.fullmatch(str(k))}
    return [*map(_plain, value)] if isinstance(value, list) else value


def _architecture(name: str, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """The library's own class for a configuration, and the configuration as it takes it."""
    library, settings = _library(), _plain(dict(settings))
    family, named = str(settings.get("model_type")), str(settings.get("architectures"))
    if "pretrained_cfg" in settings or family.startswith("timm"):
        raise InputError(f"{name} is one of timm's models. Use --model {hub.short(name)}.")
    if family not in library.CONFIG_MAPPING:
        raise InputError(
            f"transformers {library.__version__} does not know the model type of {name}, "
            f"{family!r}, and code from a model's repository is never run."
        )
    refusal = InputError(f"{name} is a {family} model, and no plain image classifier or encoder.")
    if any(settings.get(key) for key in _UNSUPPORTED):
        raise refusal
    table = library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if not (
        library.CONFIG_MAPPING[family] in table
        or library.CONFIG_MAPPING[family] in library.MODEL_FOR_IMAGE_MAPPING
        or family == "clip_vision_model"
    ):
        raise refusal
    try:
        config = library.CONFIG_MAPPING[family].from_dict(copy.deepcopy(settings))
    except Exception as error:
        raise InputError(f"The configuration of {name} is not valid: {error}") from error
    if not _classifies(named):
        table, whole = library.MODEL_MAPPING, config
        config = config.vision_config if family in _TWO_TOWERS else config
        if family == "clip" or "CLIPVisionModelWithProjection" in named:
            config.projection_dim = whole.projection_dim
            return library.CLIPVisionModelWithProjection, config
    kinds = table[type(config)] if type(config) in table else ()  # noqa: SIM401
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    if not (kinds := [each for each in kinds if each.main_input_name == "pixel_values"]):
        raise refusal
    return next((each for each in kinds if repr(each.__name__) in named), kinds[0]), config


def _loaded(name: str, kind: Any, config: Any) -> nn.Module:
    """The published weights, all but a classifier of another size."""
    net, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=hub.tensors_of(name),
        dtype=torch.float32,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    new = [*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]
    if lacking := sorted(each for each in new if not _MAY_BE_NEW.search(each)):
        raise InputError(f"The weights of {name} do not fit its configuration: {_some(lacking)}.")
    return net


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the library's progress bars, and its reports of what we check ourselves."""
    log = _library().logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()
