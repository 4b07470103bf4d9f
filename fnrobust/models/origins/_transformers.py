"""The image classifiers and encoders of the transformers library.

The library is given only a configuration and tensors, and never a name to look up. So nothing
that a repository or a checkpoint says can make it fetch or run code.
"""

import copy
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import InputError, check_range, require, unknown
from ...files import json_text
from ...words import some_of
from ..spec import ModelSpec
from ..weights.hub import Repository

RESIZE = "resize"
"""The option that makes the model itself bring its input to this side."""

PROCESSOR = "preprocessor_config.json"

# Entries of a configuration that name code to fetch, or change what the model returns.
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


class Network(nn.Module):
    """A model of the library, from normalised images to logits. An encoder gets a linear head."""

    def __init__(self, net: Any, spec: ModelSpec) -> None:
        super().__init__()
        self.net = net
        self.resize = spec.options.get(RESIZE) or None
        self.channels = getattr(net.config, "num_channels", 3)
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(net.forward).parameters
        self.keywords = {"interpolate_pos_encoding": True} if takes_any_size else {}
        # A dense pooler belongs to the pretraining of text models, and is often left untrained.
        self.pools = not hasattr(getattr(net, "pooler", None), "dense")
        self.keeps_patches = net.config.model_type == _MAE and net.config.mask_ratio == 0
        self.classifier: nn.Module | None = None
        if not is_classifier(type(net).__name__):
            with torch.no_grad():
                width = self.eval().embed(torch.zeros(1, spec.channels, *spec.size)).shape[1]
            self.classifier = nn.Linear(width, spec.classes)
            nn.init.normal_(self.classifier.weight, std=0.01)
            nn.init.zeros_(self.classifier.bias)
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        if self.classifier is None:
            return self._output(x).logits
        return self.classifier(self.embed(x))

    def embed(self, x: Tensor) -> Tensor:
        """CLIP's projected embedding, the pooled output, or else the first token."""
        output = self._output(x)
        for name in ("image_embeds", "pooler_output") if self.pools else ():
            embedding = getattr(output, name, None)
            if embedding is not None:
                return embedding.flatten(1)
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


def build(repository: Repository, spec: ModelSpec, *, pretrained: bool) -> Network:
    """The network of the spec's configuration, or else of the repository's."""
    side = spec.options.get(RESIZE, 0)
    if not isinstance(side, int):
        raise InputError(f"The option {RESIZE} is the side of the images, but is {side!r}.")
    check_range(f"The option {RESIZE}", side, at_least=0, at_most=_MAX_RESIZE)
    model_class, config = _architecture(repository, spec.config or config_of(repository))
    known = _cleaned(config.to_dict()).keys() - {"architectures", "model_type", *_UNSUPPORTED}
    for name, value in spec.options.items():
        if name == RESIZE:
            continue
        if name not in known:
            raise unknown(f"option of {repository},", name, [RESIZE, *known])
        setattr(config, name, _cleaned(value))
    config.num_labels = spec.classes
    with quietly():
        net = _load(repository, model_class, config) if pretrained else model_class(config)
    # Loading makes fixed parameters trainable, such as MAE's positions. A resumed run must agree.
    for parameter in net.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    try:
        return Network(net, spec)
    except RuntimeError as error:  # The first pass failed, as it does on too small an image.
        raise ValueError(error) from error


def config_of(repository: Repository) -> dict[str, Any]:
    """The configuration to store, so that a checkpoint can be rebuilt without the repository."""
    settings = _cleaned(repository.config())
    _architecture(repository, settings)  # It refuses a model that cannot be built.
    if settings["model_type"] == _MAE:
        settings["mask_ratio"] = 0.0  # It is for pretraining, but would act in inference too.
    return {**settings, "transformers_version": _library().__version__}


def is_classifier(architectures: object) -> bool:
    """Whether a class's name, or a configuration's list of them, is that of a classifier."""
    return "ForImageClassification" in str(architectures)


def load_processor(folder: Path) -> Any:
    """The image processor in a folder, with the Pillow backend."""
    return _library().AutoImageProcessor.from_pretrained(
        folder, trust_remote_code=False, use_fast=False
    )


def save_pretrained(
    network: Network, folder: Path, classes: Sequence[str] | None, processor: Mapping[str, Any]
) -> None:
    """Write the classifier, or the encoder without our head, as the library stores its own."""
    net = network.net
    if network.classifier is None and classes:
        net.config.id2label = dict(enumerate(classes))
        net.config.label2id = {name: i for i, name in enumerate(classes)}
    with quietly():
        net.save_pretrained(folder)
    (folder / PROCESSOR).write_text(json_text(processor), "utf-8")


def version_advice(settings: Mapping[str, Any] | None) -> str:
    """What to add when stored weights do not fit. The library renames layers now and then."""
    if not settings or "transformers_version" not in settings:
        return ""
    then, now = settings["transformers_version"], _library().__version__
    if then == now:
        return ""
    return f" They were saved with transformers {then}, and this is {now}. Install that version."


@contextmanager
def quietly() -> Iterator[None]:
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


def _library() -> Any:
    return require("transformers", "transformers")


def _cleaned(value: Any) -> Any:
    """A copy of a configuration, without the entries in `_DROPPED` at any depth."""
    if isinstance(value, dict):
        return {k: _cleaned(v) for k, v in value.items() if not _DROPPED.fullmatch(str(k))}
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    return value


def _architecture(repository: Repository, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """The library's own class for a configuration, and the configuration as that takes it."""
    library, settings = _library(), _cleaned(dict(settings))
    family, architectures = str(settings.get("model_type")), str(settings.get("architectures"))
    _check_supported(repository, family, settings)
    try:
        config = library.CONFIG_MAPPING[family].from_dict(copy.deepcopy(settings))
    except Exception as error:
        raise InputError(f"The configuration of {repository} is not valid: {error}") from error

    if is_classifier(architectures):
        classes_by_config = library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    else:
        classes_by_config, whole_config = library.MODEL_MAPPING, config
        if family in _TWO_TOWERS:
            config = config.vision_config
        if family == "clip" or "CLIPVisionModelWithProjection" in architectures:
            config.projection_dim = whole_config.projection_dim
            return library.CLIPVisionModelWithProjection, config

    found = classes_by_config[type(config)] if type(config) in classes_by_config else ()  # noqa: SIM401
    candidates = found if isinstance(found, tuple) else (found,)
    for_images = [each for each in candidates if each.main_input_name == "pixel_values"]
    if not for_images:
        raise _not_for_images(repository, family)
    named = [each for each in for_images if repr(each.__name__) in architectures]
    return (named or for_images)[0], config


def _check_supported(repository: Repository, family: str, settings: Mapping[str, Any]) -> None:
    library = _library()
    if "pretrained_cfg" in settings or family.startswith("timm"):
        raise InputError(
            f"{repository} is one of timm's models. Use --model {repository.short_name}."
        )
    if family not in library.CONFIG_MAPPING:
        raise InputError(
            f"transformers {library.__version__} does not know the model type of {repository}, "
            f"{family!r}, and code from a model's repository is never run."
        )
    config_class = library.CONFIG_MAPPING[family]
    is_for_images = (
        config_class in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        or config_class in library.MODEL_FOR_IMAGE_MAPPING
        or family == "clip_vision_model"
    )
    if not is_for_images or any(settings.get(key) for key in _UNSUPPORTED):
        raise _not_for_images(repository, family)


def _not_for_images(repository: Repository, family: str) -> InputError:
    return InputError(
        f"{repository} is a {family} model, and no plain image classifier or encoder."
    )


def _load(repository: Repository, model_class: Any, config: Any) -> nn.Module:
    """The model with its published weights, all but a classifier of another size."""
    net, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=repository.tensors(),
        dtype=torch.float32,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    not_loaded = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    missing = sorted(name for name in not_loaded if not _MAY_BE_NEW.search(name))
    if missing:
        raise InputError(
            f"The weights of {repository} do not fit its configuration: {some_of(missing)}."
        )
    return net
