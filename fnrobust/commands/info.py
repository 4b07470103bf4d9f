"""`fnrobust.info`: the size and parts of a model, and the splits and classes of a data set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from .. import models
from ..data import Preprocess, describe
from ..data.open import every_split
from ..data.splits import is_named
from ..errors import InputError, check_range, reading
from ..opening import ModelSource, find_model, is_model_path, open_model
from ..report.table import Cell, Table
from ..report.text import Line, Printed, table_lines
from ..runs import Checkpoint, Run
from ..runs.epoch_text import summary
from ..runs.storage.folder import BEST, LAST

_MOST_CLASSES = 20
_USUAL_SIZE = (32, 32)  # For a model that states none.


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
        source = find_model(
            subject,
            model=model,
            checkpoint="last" if _is_run_without_best(subject) else None,
            size=size,
            option=option,
            trust_code=trust_code,
        )
        facts, counts = _describe_model(source, channels)
    elif size or channels or option:
        raise InputError("--size, --channels and --option describe a model, and none is given.")
    splits = {}
    if data is not None:
        splits = {name: describe(split) for name, split in every_split(data, read).items()}
    return Info(facts=facts, counts=counts, splits=splits, depth=depth)


def _is_data(subject: Any) -> bool:
    if isinstance(subject, (Run, Checkpoint)) or callable(subject):
        return False
    if not isinstance(subject, (str, PathLike)):
        return True
    path = Path(subject).expanduser()
    return is_named(str(subject)) or (path.exists() and not is_model_path(path))


def _is_run_without_best(subject: Any) -> bool:
    if not isinstance(subject, (str, PathLike)):
        return False
    folder = Path(subject).expanduser()
    return (folder / LAST).is_file() and not (folder / BEST).is_file()


def _describe_model(
    source: ModelSource, channels: int | None
) -> tuple[dict[str, str], models.ModelCounts]:
    images = Preprocess(size=source.size or _USUAL_SIZE, channels=channels or 3)
    opened = open_model(source, images, pretrained=False)
    if not isinstance(opened.module, nn.Module):
        raise InputError("A function has no parts to describe. Give a module.")
    preprocess = opened.preprocess or images
    if channels not in (None, preprocess.channels):
        raise InputError(f"--channels is {channels}, but this model takes {preprocess.channels}.")
    shape = (preprocess.channels, *(preprocess.size or _USUAL_SIZE))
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
    if source.checkpoint is not None:
        facts["Weights"] = opened.weights
        facts["Class names"] = ", ".join(source.checkpoint.classes[:_MOST_CLASSES])
        facts["Threat"] = _fields_text(source.recorded("threat"))
        facts["Objective"] = _fields_text(source.recorded("objective"))
        facts["Data"] = _fields_text(source.recorded("data"))
        with reading(source.checkpoint.location, "a checkpoint with an epoch's figures"):
            facts["Figures"] = summary(source.recorded("metrics"))
    return {name: text for name, text in facts.items() if text}, counts


def _fields_text(fields: Mapping[str, Any]) -> str:
    """Such as "norm linf, eps 0.1". Empty fields are left out."""
    return ", ".join(f"{key} {value}" for key, value in fields.items() if value)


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
    rows: list[list[Cell]] = []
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
