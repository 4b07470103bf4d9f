"""`fnrobust info`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fnrobust import InputError

from . import _options as option
from ._console import table

if TYPE_CHECKING:
    from ._subject import Choice

_MOST_CLASSES = 20


def info(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL | RUN_DIR | CHECKPOINT | SOURCE]", help="What to describe."),
    ] = None,
    model: option.Model = None,
    data: option.Data = None,
    size: option.Size = None,
    channels: Annotated[
        int | None, typer.Option(metavar="N", help="Of the images, for small-cnn or a factory. [3]")
    ] = None,
    options: option.ModelOptions = None,
    depth: Annotated[int, typer.Option(min=0, help="The levels of modules to list.")] = 2,
) -> None:
    """Describe a model, a checkpoint or a data source."""
    from fnrobust.data._layout import is_named
    from fnrobust.runs._folder import BEST, LAST

    from ._subject import Choice

    if target is model is data is None:
        raise InputError("Name a model, a run, a checkpoint or a data source.")
    path = Path(target or "")
    is_run = (path / LAST).is_file()
    is_weights = path.suffix.lower() in (".safetensors", ".pt", ".pth", ".py")
    if target and not data and (is_named(target) or (path.exists() and not (is_run or is_weights))):
        target, data = None, target
    if target or model:
        which = "last" if target and is_run and not (path / BEST).is_file() else None
        given = option.model_options(options)
        _model(
            Choice(target=target, model=model, checkpoint=which, size=size, options=given),
            channels,
            depth,
        )
    elif size or channels or options:
        raise InputError("--size, --channels and --option describe a model, and none is given.")
    if data:
        _data(data)


def _model(choice: "Choice", channels: int | None, depth: int) -> None:
    from fnrobust import models
    from fnrobust.data import Preprocess
    from fnrobust.runs._history import summary

    from ._subject import foreign, from_checkpoint, saved_checkpoint

    images = Preprocess(size=(choice.size or 32,) * 2, channels=channels or 3)
    saved = saved_checkpoint(choice)
    subject = from_checkpoint(choice, *saved) if saved else foreign(choice, images, untrained=True)
    preprocess = subject.preprocess or images
    if channels not in (None, preprocess.channels):
        raise InputError(f"--channels is {channels}, but this model takes {preprocess.channels}.")
    shape = (preprocess.channels, *(preprocess.size or (32, 32)))
    counts = models.count_model(subject.module, shape)
    facts = {
        "Model": subject.name,
        "Parameters": f"{counts.parameters:,}",
        "Multiply-accumulates": f"{counts.macs:,} for an image of {'×'.join(map(str, shape))}",
        "Classes": str(models.count_outputs(subject.module, shape)),
        "Preprocessing": str(preprocess),
        "Normalisation": subject.normalization,
    }
    if saved:
        facts["Weights"] = subject.weights
        facts["Class names"] = ", ".join(saved[1].classes[:_MOST_CLASSES])
        for name in ("threat", "data"):
            facts[name.title()] = ", ".join(
                f"{k} {v}" for k, v in subject.info.get(name, {}).items() if v
            )
        facts["Figures"] = summary(subject.info.get("metrics", {}))
    table([], [(name, text) for name, text in facts.items() if text])
    table(
        ["Module", "Parameters", "Multiply-accumulates"],
        [
            [name, f"{parameters:,}", f"{macs:,}"]
            for name, (parameters, macs) in counts.by_module.items()
            if name.count(".") < depth and (parameters or macs)
        ],
    )
    table(
        ["Operator", "Multiply-accumulates"], [[k, f"{v:,}"] for k, v in counts.by_operator.items()]
    )


def _data(source: str) -> None:
    from fnrobust.data import describe
    from fnrobust.data._layout import find_splits

    splits = {split: describe(opener()) for split, opener in find_splits(source).items()}

    def sizes(each: dict) -> str:
        return " to ".join(
            dict.fromkeys("×".join(map(str, each[k])) for k in ("smallest", "largest"))
        )

    table(
        ["Split", "Images", "Classes", "Channels", "Size (in a sample)"],
        [
            [k, f"{d['images']:,}", len(d["classes"]), d["channels"], sizes(d)]
            for k, d in splits.items()
        ],
    )
    counts = [dict(zip(d["classes"], d["counts"], strict=True)) for d in splits.values()]
    names = list(dict.fromkeys(name for each in counts for name in each))[:_MOST_CLASSES]
    table(["Class", *splits], [[name, *[f"{c.get(name, 0):,}" for c in counts]] for name in names])
