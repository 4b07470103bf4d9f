"""How to run an evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike

import torch

from ...errors import InputError, check_range, choose
from ...parallel import World
from ..inputs.other_model import OtherModel
from ..result import Progress

PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "int8": None}
"""The precisions of a search, with the type to which autocast lowers each."""


@dataclass(kw_only=True)
class Options:
    """How to run measurements.

    Attributes:
        seed: Decides every random draw.
        flip: Average the logits over each image and its mirror, and measure that model.
        surrogate: Gives the gradients, while the model gives the outputs and the verdicts.
        batch_size: For each process. It changes only rounding. By default it follows from the
            memory that the model needs, and it is halved whenever memory runs out.
        precision: Of the search, "float32", "bfloat16" or "int8". In each, an image counts as
            adversarial only if it fools the model in float32.
        compile: By default, only if the job is long enough to repay it.
        keep_images: Hold only this many adversarial images of each attack. By default all.
        state: A file in which to record finished work, and from which to resume.
        cache: In place of `state`, a folder in which to keep such a file until the work is done.
        code: Digests of anything else that must not change before resuming, such as source files.
        world: The processes that share the work. Each must make the same call. By default there is
            one, on the model's device.
        progress: Called many times a stage.
    """

    seed: int = 0
    flip: bool = False
    surrogate: OtherModel | None = None
    batch_size: int | None = None
    precision: str = "float32"
    compile: bool | None = None
    keep_images: int | None = None
    state: str | PathLike[str] | None = None
    cache: str | PathLike[str] | None = None
    code: Sequence[str] = ()
    world: World | None = None
    progress: Callable[[Progress], None] | None = None

    def __post_init__(self) -> None:
        if self.state is not None and self.cache is not None:
            raise InputError("Give a state file or a cache folder, but not both.")
        check_range("batch_size", self.batch_size, at_least=1)
        check_range("keep_images", self.keep_images, at_least=0)
        choose("precision", self.precision, PRECISIONS)
        self.precision = self.precision.lower()
