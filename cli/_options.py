"""The options that several commands share."""

import itertools
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fnrobust import InputError

Recipe = Annotated[
    str | None, typer.Argument(metavar="[RECIPE | FILE.toml]", help="See `fnrobust recipes`.")
]
Data = Annotated[str | None, typer.Option(metavar="SOURCE", help="A name, a folder or a file.")]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="small-cnn, a timm name, torchvision/NAME or FILE.py:FACTORY."
    ),
]
Pretrained = Annotated[
    bool, typer.Option("--pretrained", help="Start from the named model's published weights.")
]
Weights = Annotated[str | None, typer.Option(metavar="FILE", help="A file or URL of weights.")]
Attack = Annotated[
    str | None, typer.Option(metavar="none|fgsm|pgd|apgd", help="The training attack.")
]
Norm = Annotated[str | None, typer.Option(metavar="linf|l2|l1", help="The threat model's norm.")]
Eps = Annotated[
    str | None, typer.Option(metavar="RADIUS", help="For pixels in [0, 1], such as 8/255 or 0.1.")
]
Epochs = Annotated[int | None, typer.Option(metavar="N", help="The length of the run.")]
BatchSize = Annotated[int | None, typer.Option(metavar="N", help="The total over all devices.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Decides every random draw.")]
Out = Annotated[
    str | None, typer.Option(metavar="DIR", help="A folder or URL. By default a new one in runs/.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue what is in --out.")]
ResumeIfExists = Annotated[
    bool, typer.Option("--resume-if-exists", help="Continue what is in --out, or else start.")
]
Compile = Annotated[
    bool | None,
    typer.Option("--compile/--no-compile", help="By default, if the job is long enough."),
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Any option of the configuration."),
]
Target = Annotated[
    str | None,
    typer.Argument(metavar="[RUN_DIR | CHECKPOINT]", help="A path or URL, or a model's name."),
]
Which = Annotated[
    str | None, typer.Option(metavar="best|last", help="Which of a run's checkpoints. [best]")
]
Ema = Annotated[
    bool | None,
    typer.Option("--ema/--no-ema", help="Averaged or live weights. By default those that won."),
]
Size = Annotated[int | None, typer.Option(metavar="N", min=1, help="The side of the images.")]
Classes = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The names of foreign weights' outputs, by line."),
]
Normalization = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="For foreign weights: none, imagenet, cifar10, …, or MEAN/STD."
    ),
]
ModelOptions = Annotated[
    list[str] | None,
    typer.Option("--option", metavar="KEY=VALUE", help="An argument of the model's constructor."),
]
Suite = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        help="clean, pgd, fast, short, standard, plus, rand, or a list such as apgd-ce,square.",
    ),
]
Limit = Annotated[int | None, typer.Option(metavar="N", min=1, help="Take only so many images.")]
Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the figures here.")
]
Device = Annotated[
    str | None, typer.Option(metavar="cpu|cuda|cuda:N", help="By default CUDA, where there is one.")
]
Devices = Annotated[
    int | None,
    typer.Option(min=1, help="Processes to use: one for each GPU, or CPU processes without one."),
]
TrustCode = Annotated[
    bool,
    typer.Option("--trust-code", help="Run the Python code that someone else's run names."),
]

KEYS = {
    "data": "data.source",
    "model": "model.name",
    "pretrained": "model.pretrained",
    "weights": "model.weights",
    "attack": "attack.name",
    "norm": "threat.norm",
    "eps": "threat.eps",
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "seed": "train.seed",
    "compile": "execution.compile",
}


def overrides(params: dict[str, Any]) -> dict[str, Any]:
    """The values that a command's flags and `--set` give, by their dotted names."""
    from fnrobust.config._load import assignment, parsed

    flags = {**params, "pretrained": params["pretrained"] or None}
    values = parsed({key: flags[flag] for flag, key in KEYS.items() if flags[flag] is not None})
    by_flag = dict(values)
    for text in params["settings"] or ():
        for key, value in parsed(dict([assignment(text)])).items():
            if by_flag.get(key, value) != value:
                raise InputError(f"{key} is given twice: by its own flag, and by --set {text}.")
            values[key] = value
    return values


def model_options(texts: list[str] | None) -> dict[str, Any]:
    from fnrobust.config._load import assignment

    pairs = (assignment(f"model.options.{text}") for text in texts or ())
    return {key.removeprefix("model.options."): value for key, value in pairs}


def resume_mode(out: str | None, resume: bool, if_exists: bool) -> bool | Literal["if-exists"]:
    if resume and if_exists:
        raise InputError("Give either --resume or --resume-if-exists, not both.")
    if out is None and (resume or if_exists):
        raise InputError("There is nothing to resume without --out, which names the run's folder.")
    return "if-exists" if if_exists else resume


def new_folder(label: str) -> str:
    """Make a folder in runs/ that no other process has, named for the time and the label."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_.]+', '-', label)}"
    for number in itertools.count():
        path = Path("runs", f"{name}-{number}" if number else name)
        try:
            path.parent.mkdir(exist_ok=True)
            if not path.exists():
                path.mkdir()
                break
        except OSError as error:
            if not path.exists():
                raise InputError(f"Cannot make {path}: {error.strerror}. Choose --out.") from error
    return str(path)


_READ_IN_FOLDERS = re.compile(
    r"config\.toml|metrics\.jsonl|log\.txt|summary\.json|.*\.safetensors"
    r"|(train|val|test)[./].*(?<!\.json)(?<!\.html)"
)


def spare_inputs(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Refuse an output that would replace an input, or a file of a run or a data set."""
    sources = [Path(given).expanduser().resolve() for given in inputs if given]
    for path in (path.resolve() for path in outputs if path and path.is_file()):
        inside = [path.relative_to(s).as_posix() for s in sources if path.is_relative_to(s)]
        if any(name == "." or _READ_IN_FOLDERS.fullmatch(name) for name in inside):
            raise InputError(f"{path} is part of the input, so it cannot be an output too.")
