"""Opening a model to train it: built for the data, with whichever of its weights fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from .. import models
from ..data import Preprocess
from ..models.lora import merged
from ..models.normalize import Statistics
from ..models.origins import Origin, PythonModel
from ..models.weights.wrappers import unwrap
from ..tree.types import Weights
from ._assumptions import recognition_in_words, usual_statistics
from ._types import ModelSource, OpenedModel


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """What training asks of a model, beside fitting its images and classes.

    Attributes:
        layers: A spec that says how to change the network's layers, as `blurpool` does. Its name,
            classes, channels, size, options and normalisation are replaced.
        seed: Decides the weights that are not loaded.
        new_head: Leave out the saved classifier, even if it fits.
        resumes: The source's checkpoint is the last of the run that continues. It stands in for
            whatever that run began from, and nothing is loaded, since the run's state follows.
    """

    layers: models.ModelSpec = field(default_factory=models.ModelSpec)
    seed: int = 0
    new_head: bool = False
    resumes: bool = False


def open_to_finetune(
    source: ModelSource,
    images: Preprocess,
    classes: Sequence[str],
    finetuning: FineTuning,
    *,
    pretrained: bool,
) -> OpenedModel:
    """The model to train. Its `weights` say what was loaded, and are empty if nothing was."""
    origin, spec = source.origin, None
    assert origin is not None
    statistics = usual_statistics(source, pretrained=pretrained)
    weights = None if finetuning.resumes else _saved_weights(source)
    if isinstance(origin, PythonModel):
        assert isinstance(origin.model, nn.Module)
        module = origin.model if weights is None else origin.copy()
    else:
        module, spec = _build(source, origin, images, len(classes), finetuning, pretrained)

    sentences = []
    if weights is not None:
        recognition = recognition_in_words(source, size_is_assumed=False)
        if recognition is not None:
            sentences.append(f"The weights were {recognition}.")
        sentences.append(str(models.finetune_from(module, weights, new_head=finetuning.new_head)))

    if spec is not None:
        if source.normalization is None:
            statistics = _saved_statistics(source, module, weights, statistics)
        spec = spec.with_statistics(statistics)
        if spec.statistics is not None:
            module = models.Normalized(module, *spec.statistics)
    return OpenedModel(
        module=module,
        preprocess=images,
        classes=tuple(classes),
        origin=origin,
        weights=" ".join(sentences),
        spec=spec,
        is_callers_own=module is source.python_model,
    )


def _build(
    source: ModelSource,
    origin: Origin,
    images: Preprocess,
    classes: int,
    finetuning: FineTuning,
    pretrained: bool,
) -> tuple[nn.Module, models.ModelSpec]:
    """The network without its normalisation, and the spec that rebuilds it."""
    assert images.size is not None
    spec = replace(
        finetuning.layers,
        name=origin.name,
        classes=classes,
        channels=images.channels,
        size=images.size,
        options=source.options,
    )
    saved = source.checkpoint.spec if source.checkpoint else None
    if saved is not None and saved.name == spec.name:
        # A checkpoint of the same model has all its weights, and the published ones may be gone.
        pretrained = False
        if finetuning.resumes:
            spec = replace(spec, config=saved.config, source=saved.source)
    spec = origin.described_in(spec)
    network = models.create_model(spec, pretrained=pretrained, seed=finetuning.seed)
    # A factory decides its own number of outputs.
    outputs = models.count_outputs(network, (spec.channels, *spec.size))
    return network, replace(spec, classes=outputs)


def _saved_weights(source: ModelSource) -> Weights | None:
    if source.checkpoint is None:
        return source.weights.tensors if source.weights else None
    weights = source.checkpoint.chosen_weights()
    return merged(weights) if source.checkpoint.has_adapters else weights


def _saved_statistics(
    source: ModelSource, network: nn.Module, weights: Weights | None, usual: Statistics | None
) -> Statistics | None:
    """The normalisation that the weights come with. A checkpoint without one was trained so."""
    if weights is not None:
        saved = unwrap(weights, network).statistics
        return saved if saved or source.checkpoint else usual
    if source.checkpoint is not None:  # The run resumes.
        return source.checkpoint.spec.statistics if source.checkpoint.spec else None
    return usual
