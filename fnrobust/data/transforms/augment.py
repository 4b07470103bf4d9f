"""The description of a training pipeline. The loader and `batch_augment` each do their part."""

from dataclasses import dataclass, fields

from ...errors import InputError, check_range, unknown
from .preprocess import MAX_SIDE

_CHOICES = {
    "interpolation": ("bilinear", "bicubic", "random"),
    "policy": (
        "none",
        "randaugment",
        "randaugment-original",
        "randaugment-torchvision",
        "autoaugment-imagenet",
        "autoaugment-cifar10",
        "autoaugment-svhn",
        "augmix",
    ),
    "fill": ("mean", "black"),
    "erase_fill": ("pixel", "color", "zero", "clipped"),
    "mix_mode": ("batch", "pair", "example"),
}
_FRACTIONS = (
    "flip",
    "vertical_flip",
    "color_jitter",
    "cutout",
    "erase",
    "mix_probability",
    "cutmix_share",
)


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Augmentation of training images, in the order of the fields. By default there is none."""

    size: int | None = None
    """Side of the training images. By default they have the size of the validation images."""
    min_size: int | None = None
    """Side at which the resolution ramp begins. By default there is no ramp."""
    ramp_epochs: tuple[int, int] = (0, 0)
    """The last epoch at `min_size`, and the first at full size, counted from 0."""
    pad: int = 0
    """Black pixels added on each side, before a random crop."""
    resized_crop: bool = False
    """Take a random resized crop, in place of the validation pipeline."""
    crop_area: tuple[float, float] = (0.08, 1.0)
    """Range of the resized crop's share of the image."""
    crop_aspect: tuple[float, float] = (3 / 4, 4 / 3)
    """Range of the resized crop's width over its height."""
    interpolation: str = "bicubic"
    """Of the resized crop and the policy: bilinear, bicubic, or random for either."""
    flip: float = 0.0
    """Probability of a horizontal flip."""
    vertical_flip: float = 0.0
    """Probability of a vertical flip."""
    policy: str = "none"
    """none, randaugment (timm's increasing set), randaugment-original, randaugment-torchvision,
    autoaugment-imagenet, autoaugment-cifar10, autoaugment-svhn or augmix."""
    operations: int = 2
    """Operations that RandAugment draws for each image."""
    magnitude: float | None = None
    """Strength out of 10, or out of 30 in randaugment-torchvision. By default 9; in AugMix, 3."""
    magnitude_std: float = 0.5
    """Standard deviation of the magnitude, in randaugment and randaugment-original."""
    fill: str = "mean"
    """Colour of what the policy and Cutout leave empty: mean (the model's) or black."""
    color_jitter: float = 0.0
    """Brightness, contrast and saturation are each scaled by up to 1 ± this."""
    rotation: float = 0.0
    """Largest rotation, in degrees."""
    cutout: float = 0.0
    """Probability of Cutout."""
    cutout_size: int | None = None
    """Side of Cutout's square. By default half the image's, so 16 for CIFAR."""
    erase: float = 0.0
    """Probability of random erasing."""
    erase_count: int = 1
    """Largest number of boxes erased from an image."""
    erase_fill: str = "pixel"
    """pixel or color, from N(0.5, 0.25²) truncated to [0, 1]; zero; or clipped, from N(0, 1)."""
    erase_clean_split: bool = True
    """With splits, whether the first view is erased too."""
    splits: int = 1
    """Views of each image. They share a crop and flips, and the first gets nothing more."""
    mixup: float = 0.0
    """α of Mixup, or 0 for none."""
    cutmix: float = 0.0
    """α of CutMix, or 0 for none."""
    cutmix_sides: tuple[float, float] | None = None
    """Turns on CutMix with each side of the box a uniform share in this range."""
    cutmix_share: float = 0.5
    """Probability of CutMix, when Mixup is on too."""
    mix_probability: float = 1.0
    """Probability of mixing at all."""
    mix_mode: str = "batch"
    """What shares one draw of the mixing: batch, pair or example."""
    mix_off_epoch: int | None = None
    """The epoch from which there is no mixing, counted from 0."""

    def __post_init__(self) -> None:
        for name, known in _CHOICES.items():
            value = getattr(self, name).lower()
            if value not in known:
                raise unknown(name, value, known)
            object.__setattr__(self, name, value)
        for name in _FRACTIONS:
            check_range(name, getattr(self, name), at_least=0, at_most=1)
        for name in ("size", "min_size", "cutout_size"):
            check_range(name, getattr(self, name), at_least=1, at_most=MAX_SIDE)
        for name in ("operations", "erase_count", "splits"):
            check_range(name, getattr(self, name), at_least=1, at_most=16)
        for name in ("magnitude_std", "mixup", "cutmix", "mix_off_epoch"):
            check_range(name, getattr(self, name), at_least=0)
        check_range("pad", self.pad, at_least=0, at_most=1024)
        check_range("rotation", self.rotation, at_least=0, at_most=180)
        strongest = 30 if self.policy == "randaugment-torchvision" else 10
        check_range("magnitude", self.magnitude, at_least=0, at_most=strongest)
        self._check_pair("ramp_epochs", at_least=0)
        self._check_pair("crop_area", above=0)
        self._check_pair("crop_aspect", above=0)
        self._check_pair("cutmix_sides", above=0, at_most=1)
        self._check_combination()

    @property
    def mixes(self) -> bool:
        """Whether Mixup or CutMix is on, so that labels are soft."""
        return self.mixup > 0 or self.cutmix > 0 or self.cutmix_sides is not None

    def mix_probability_at(self, epoch: int) -> float:
        """The probability of mixing in an epoch, counted from 0."""
        is_off = self.mix_off_epoch is not None and epoch >= self.mix_off_epoch
        return 0.0 if is_off else self.mix_probability

    def size_at(self, epoch: int, full: tuple[int, int]) -> tuple[int, int]:
        """Height and width of training images in an epoch, where validation's are `full`.

        Along the ramp, sides are rounded to multiples of 32 (Singh et al. 2023).
        """
        height, width = (self.size, self.size) if self.size else full
        low, (first, last) = self.min_size, self.ramp_epochs
        if low is None:
            return height, width
        if low > min(height, width):
            raise InputError(f"min_size is {low}, above the final size of {height}×{width}.")

        def side(high: int) -> int:
            if epoch <= first:
                return low
            if epoch >= last:
                return high
            exact = low + (high - low) * (epoch - first) / (last - first)
            return min(max(round(exact / 32) * 32, low), high)

        return side(height), side(width)

    def _check_pair(self, name: str, **bounds: float) -> None:
        pair = getattr(self, name)
        if pair is None:
            return
        for value in pair:
            check_range(name, value, **bounds)
        if len(pair) != 2 or pair[0] > pair[1]:
            raise InputError(f"{name} must be a low and a high value, but is {pair}.")
        object.__setattr__(self, name, tuple(pair))

    def _check_combination(self) -> None:
        changed = {f.name for f in fields(self) if getattr(self, f.name) != f.default}
        if ("min_size" in changed) != ("ramp_epochs" in changed):
            raise InputError("The resolution ramp needs both min_size and ramp_epochs.")
        if self.splits > 1 and self.mixes:
            raise InputError("Augmentation splits cannot be combined with Mixup or CutMix.")
        differ_by_view = {"policy", "color_jitter", "rotation", "cutout", "erase"}
        if self.splits > 1 and changed.isdisjoint(differ_by_view):
            raise InputError(
                f"splits is {self.splits}, but the views would be alike. Choose a policy."
            )


def on_host(augment: Augment) -> bool:
    """Whether images pass one by one through the loader's augmentation, which then pads too."""
    return augment.resized_crop or augment.policy != "none"
