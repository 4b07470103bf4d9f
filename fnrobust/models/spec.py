"""The description from which a model is built, and rebuilt from a checkpoint."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..errors import InputError, check_range
from ..plugins import is_factory, pin
from ..words import counted
from .normalize import Statistics

SMALL_CNN = "small-cnn"


@dataclass(frozen=True)
class ModelSpec:
    """All that `create_model` needs. `ModelSpec(**asdict(spec))` survives a trip through JSON."""

    name: str = SMALL_CNN
    """`small-cnn`, a timm name, `torchvision/NAME`, `hf:OWNER/NAME` or `FILE.py:FACTORY`."""
    classes: int = 10
    channels: int = 3
    size: tuple[int, int] = (32, 32)
    """The height and width of the images."""
    mean: tuple[float, ...] | None = None
    """With `std`, the model begins with (x − mean)/std. One value, or one for each channel."""
    std: tuple[float, ...] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments for the constructor or the factory. timm's usual ones are `drop_rate`,
    `drop_path_rate`, `drop_block_rate`, `global_pool`, `act_layer` and `patch_size`."""
    variable_size: bool = False
    """Accept other sizes too, as a resolution ramp needs. ViTs then resample their positions."""
    blurpool: bool = False
    """Blur the input of each strided convolution that has at least 16 input channels."""
    bn_splits: int = 1
    """Equal blocks of a training batch, each with batch-norm layers of its own."""
    bn_momentum: float | None = None
    bn_eps: float | None = None
    sha256: str | None = None
    """The digest of a factory's file. It is filled in, and a file that differs is not run."""
    lora: int = field(default=0, kw_only=True)
    """The rank of LoRA adapters. With them, only they and the classifier are trainable."""
    lora_on: Literal["weights", "calls"] = field(default="weights", kw_only=True)
    """With calls, an adapter acts only where its layer is called, and not on its `weight`."""
    source: str | None = field(default=None, kw_only=True)
    """The published model that training began from, as `hf:OWNER/NAME@COMMIT` or `hf:FOLDER`. A
    run stores the frozen tensors that come from it only once."""
    config: dict[str, Any] | None = field(default=None, kw_only=True, repr=False)
    """The configuration of an `hf:` model. By default that in its config.json."""
    files: dict[str, str] | None = field(default=None, kw_only=True, repr=False)
    """The text of the JSON files that describe an `hf:` model, for when that model is gone."""

    def __post_init__(self) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        put("size", (self.size,) * 2 if isinstance(self.size, int) else tuple(self.size))
        if len(self.size) != 2:
            raise InputError(f"size must be a height and a width, but is {self.size}.")
        check_range("The number of classes", self.classes, at_least=2)
        check_range("channels", self.channels, at_least=1)
        check_range("The image size", min(self.size), at_least=1)
        check_range("The rank of LoRA", self.lora, at_least=0, at_most=1024)
        check_range("bn_splits", self.bn_splits, at_least=1)
        check_range("bn_momentum", self.bn_momentum, at_least=0, at_most=1)
        check_range("bn_eps", self.bn_eps, above=0)
        if (self.mean is None) != (self.std is None):
            raise InputError("Normalisation needs both a mean and a std, or neither.")
        if self.mean is not None and self.std is not None:
            put("mean", self._for_each_channel("mean", self.mean))
            put("std", self._for_each_channel("std", self.std))
            check_range("std", min(self.std), above=0)
        if is_factory(self.name) and self.sha256 is None:
            name, digest = pin(self.name)
            put("name", name)
            put("sha256", digest)

    @property
    def statistics(self) -> Statistics | None:
        """The mean and the standard deviation together, or None for no normalisation."""
        return (self.mean, self.std) if self.mean and self.std else None

    def with_statistics(self, statistics: Statistics | None) -> "ModelSpec":
        """The same spec with this normalisation, fitted to its channels."""
        mean, std = statistics or (None, None)
        return replace(self, mean=mean, std=std)

    def _for_each_channel(self, name: str, given: tuple[float, ...]) -> tuple[float, ...]:
        values = tuple(float(value) for value in given)
        for value in values:
            check_range(name, value)
        if len(values) == self.channels:
            return values
        if len(values) == 1:
            return values * self.channels
        if self.channels == 1 and values:  # Statistics of colour images, for grey ones.
            return (sum(values) / len(values),)
        raise InputError(
            f"{name} has {counted(len(values), 'value')}, for {counted(self.channels, 'channel')}."
        )
