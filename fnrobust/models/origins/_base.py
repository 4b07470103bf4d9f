"""What every origin of a model can say and do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import nn

from ...errors import InputError
from ..normalize import Statistics
from ..spec import ModelSpec


class ModelDefaults(NamedTuple):
    """What a named model expects, as its published weights were evaluated.

    The shorter side is resized to ⌊size/crop_ratio⌋, and the centre is cropped to `size`. A ratio
    above 1 leaves a border. `mean` and `std` are None for a model that takes [0, 1] images as
    they are.

    Attributes:
        crop_mode: How an image is fitted. Beside "center", "center-floor" rounds the crop's corner
            down, as transformers does. "squash" resizes both sides whatever the aspect, and
            "border" resizes the longer side and pads the other with the mean colour. An image
            processor has "none" if it leaves the size alone, and "other" if it does none of these.
        knows_normalization: False if trained weights for this model may need any normalisation.
    """

    classes: int
    channels: int
    size: tuple[int, int]
    crop_ratio: float
    interpolation: str
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    crop_mode: str = "center"
    knows_normalization: bool = True

    @property
    def statistics(self) -> Statistics | None:
        """The mean and the standard deviation together, or None for no normalisation."""
        return (self.mean, self.std) if self.mean and self.std else None

    def check_resizing(self) -> None:
        """Refuse to bring images to `size`, unless that is what the model's publishers do."""
        causes = {
            "none": "does not resize images, so it gives no size for these",
            "other": "resizes or crops images in a way that fnrobust cannot reproduce",
        }
        if self.crop_mode in causes:
            raise InputError(
                f"The model's image processor {causes[self.crop_mode]}. Choose a size with --size "
                "(in training, --set data.size), to which the shorter side is resized before the "
                "centre is cropped. Images that you have brought to that size stay as they are."
            )


def crop_ratio(crop: int, resized: int) -> float:
    """The ratio for which ⌊crop/ratio⌋ is `resized`: a hair less than their quotient."""
    return 1.0 if crop == resized else crop / resized - 1e-9


@dataclass(frozen=True)
class Origin(ABC):
    """Where a network comes from. Making one downloads nothing and runs no code of the user's.

    Attributes:
        name: As reports and specs have it.
        always_pretrained: Whether the name means the published weights, even if nobody asks.
        is_users_own: Whether the network comes finished, with its weights and its shape. If not,
            it is built for the classes, channels and size of a spec.
    """

    name: str

    always_pretrained: ClassVar[bool] = False
    is_users_own: ClassVar[bool] = False

    @property
    def is_trained(self) -> bool:
        """Whether the network may have trained weights when none were asked for."""
        return self.always_pretrained or self.is_users_own

    @property
    def short_name(self) -> str:
        """A name for the folder of a run."""
        return self.name.partition(":")[0]

    @abstractmethod
    def build(self, spec: ModelSpec, *, pretrained: bool) -> nn.Module:
        """A new network, without its normalisation. `pretrained` loads the published weights."""

    def defaults(self) -> ModelDefaults | None:
        """Its own preprocessing, or None if it takes any images. An unknown name is an error."""
        return None

    def labels(self) -> tuple[str, ...] | None:
        """The names of its published classifier's outputs. None if they are not published."""
        return None

    def pinned(self) -> "Origin":
        """The same origin, under a name that will mean the same files later."""
        return self

    def described_in(self, spec: ModelSpec) -> ModelSpec:
        """The spec, with what rebuilds the network if its published files are gone."""
        return spec

    def hub_weights(self) -> str | None:
        """The pinned `hf:` name of its published weights, if the Hugging Face Hub has them."""
        return None

    def _refuse_pretrained(self, pretrained: bool) -> None:
        if pretrained:
            raise InputError(f"{self.name} has no pretrained weights to download.")
