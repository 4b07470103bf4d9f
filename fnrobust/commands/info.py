"""`fnrobust.info`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from .. import models
from ..data import Preprocess, describe
from ..data.layout import is_named
from ..data.open import every_split
from ..errors import InputError, check_range, reading
from ..models.weights.programs import program_in
from ..report.table import Table
from ..report.text import Line, Printed, table_lines
from ..runs import Checkpoint, Run
from ..runs.history import summary
from ..runs.storage.folder import BEST, LAST
from ._foreign import foreign
from ._subject import MODEL_SUFFIXES, PROGRAM, Choice, choice_of, from_checkpoint, saved_checkpoint

_MOST_CLASSES = 20


@dataclass(frozen=True, kw_only=True)
class Info(Printed):
    """What `fnrobust.info` found. `print` gives what the command prints.

    Attributes:
        facts: What there is to say of the model, in words, by heading.
        counts: Its parameters and multiply-accumulates, or None without a model.
        splits: `data.describe` of each split of the data.
        depth: The levels of modules to print.
    """

    facts: dict[str, str]
    counts: models.ModelCounts | None
    splits: dict[str, dict[str, Any]]
    depth: int

    def _lines(self) -> Iterator[Line]:
        yield from table_lines(Table([], list(self.facts.items())))
        if self.counts is not None:
            yield from table_lines(_modules_table(self.counts, self.depth))
            yield from table_lines(_operators_table(self.counts))
        yield from table_lines(_splits_table(self.splits))
        yield from table_lines(_classes_table(self.splits))


def info(
    subject: Any = None,
    *,
    model: str | nn.Module | None = None,
    data: Any = None,
    read: Mapping[str, Any] | Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    option: Mapping[str, Any] | Sequence[str] | None = None,
    depth: int = 2,
    trust_code: bool = False,
) -> Info:
    """Describe a model, a run, a checkpoint or a data set.

    Args:
        subject: What to describe.
        model: An architecture or a module, as for `evaluate`.
        data: A data set to describe beside the model.
        read: As for `evaluate`.
        size: The side of the images, or their height and width.
        channels: Those of the images, for a model that does not say. By default 3.
        option: Arguments of the model's constructor.
        depth: The levels of modules to list.
        trust_code: Run the Python code that someone else's run names.
    """
    check_range("--depth", depth, at_least=0)
    if subject is None and model is None and data is None:
        raise InputError("Name a model, a run, a checkpoint or a data source.")
    if subject is not None and data is None and _is_data(subject):
        subject, data = None, subject
    facts: dict[str, str] = {}
    counts = None
    if subject is not None or model is not None:
        folder = Path(subject) if isinstance(subject, (str, PathLike)) else None
        unfinished = folder and (folder / LAST).is_file() and not (folder / BEST).is_file()
        which = "last" if unfinished else None
        facts, counts = _of_model(
            choice_of(
                subject,
                model=model,
                checkpoint=which,
                size=size,
                option=option,
                trust_code=trust_code,
            ),
            channels,
        )
    elif size or channels or option:
        raise InputError("--size, --channels and --option describe a model, and none is given.")
    found = {} if data is None else every_split(data, read)
    splits = {split: describe(source) for split, source in found.items()}
    return Info(facts=facts, counts=counts, splits=splits, depth=depth)


def _is_data(subject: Any) -> bool:
    if isinstance(subject, (Run, Checkpoint)) or callable(subject):
        return False
    if not isinstance(subject, (str, PathLike)):
        return True
    path = Path(subject).expanduser()
    is_run = (path / LAST).is_file() or (path / BEST).is_file()
    is_program = program_in(path) is not None or program_in(path / PROGRAM) is not None
    is_model = is_run or is_program or path.suffix.lower() in (*MODEL_SUFFIXES, ".py")
    return is_named(str(subject)) or (path.exists() and not is_model)


def _of_model(choice: Choice, channels: int | None) -> tuple[dict[str, str], models.ModelCounts]:
    images = Preprocess(size=choice.size or (32, 32), channels=channels or 3)
    saved = saved_checkpoint(choice)
    opened = from_checkpoint(choice, saved) if saved else foreign(choice, images, untrained=True)
    if not isinstance(opened.module, nn.Module):
        raise InputError("A function has no parts to describe. Give a module.")
    preprocess = opened.preprocess or images
    if channels not in (None, preprocess.channels):
        raise InputError(f"--channels is {channels}, but this model takes {preprocess.channels}.")
    shape = (preprocess.channels, *(preprocess.size or (32, 32)))
    classes = models.count_outputs(opened.module, shape)
    counts = models.count_model(opened.module, shape)
    facts = {
        "Model": opened.name,
        "Parameters": f"{counts.parameters:,}",
        "Multiply-accumulates": f"{counts.macs:,} for an image of {_shape_text(shape)}",
        "Classes": str(classes),
        "Preprocessing": str(preprocess),
        "Normalisation": opened.normalization,
    }
    if saved:
        facts["Weights"] = opened.weights
        facts["Class names"] = ", ".join(saved.checkpoint.classes[:_MOST_CLASSES])
        for name in ("threat", "data"):
            recorded = saved.recorded(name).items()
            facts[name.title()] = ", ".join(f"{key} {value}" for key, value in recorded if value)
        with reading(saved.checkpoint.location, "a checkpoint with an epoch's figures"):
            facts["Figures"] = summary(saved.recorded("metrics"))
    return {name: text for name, text in facts.items() if text}, counts


def _modules_table(counts: models.ModelCounts, depth: int) -> Table:
    rows = [
        [name, f"{parameters:,}", f"{macs:,}"]
        for name, (parameters, macs) in counts.by_module.items()
        if name.count(".") < depth and (parameters or macs)
    ]
    return Table(["Module", "Parameters", "Multiply-accumulates"], rows)


def _operators_table(counts: models.ModelCounts) -> Table:
    rows = [[name, f"{macs:,}"] for name, macs in counts.by_operator.items()]
    return Table(["Operator", "Multiply-accumulates"], rows)


def _splits_table(splits: Mapping[str, Mapping[str, Any]]) -> Table:
    rows = []
    for name, split in splits.items():
        smallest, largest = _shape_text(split["smallest"]), _shape_text(split["largest"])
        sizes = smallest if smallest == largest else f"{smallest} to {largest}"
        rows.append([name, f"{split['images']:,}", len(split["classes"]), split["channels"], sizes])
    return Table(["Split", "Images", "Classes", "Channels", "Size (in a sample)"], rows)


def _classes_table(splits: Mapping[str, Mapping[str, Any]]) -> Table:
    """The number of images of the first classes, in each split."""
    by_split = [dict(zip(each["classes"], each["counts"], strict=True)) for each in splits.values()]
    names = list(dict.fromkeys(name for counts in by_split for name in counts))
    rows = [
        [name, *(f"{counts.get(name, 0):,}" for counts in by_split)]
        for name in names[:_MOST_CLASSES]
    ]
    return Table(["Class", *splits], rows)


def _shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))
