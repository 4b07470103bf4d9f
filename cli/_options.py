"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ._choices import EVALUATION_ATTACKS, SUITES, THREAT_MODELS, TRAINING_ATTACKS

FACTORY = "FILE.py:FACTORY"

Recipe = Annotated[
    str | None, typer.Argument(metavar="[RECIPE | FILE.toml]", help="See `fnrobust recipes`.")
]
Data = Annotated[str | None, typer.Option(metavar="SOURCE", help="A name, a folder or a file.")]
Read = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="How to read data that could be read in two ways: image=COLUMN, label=COLUMN, "
        "first_label=0|1, label_names=true, pixel_max=N or shape=HxWxC. train_split=NAME, "
        "val_split=NAME and test_split=NAME choose a split.",
    ),
]
Split = Annotated[
    str | None, typer.Option(metavar="NAME", help="The split of the data to evaluate on.")
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="small-cnn, a timm name, torchvision/NAME, hf:OWNER/NAME or FILE.py:FACTORY.",
    ),
]
Pretrained = Annotated[
    bool, typer.Option("--pretrained", help="Start from the named model's published weights.")
]
Weights = Annotated[str | None, typer.Option(metavar="FILE", help="A file or URL of weights.")]
Attack = Annotated[
    str | None,
    typer.Option(metavar="|".join(TRAINING_ATTACKS), help=f"The training attack, or {FACTORY}."),
]
Norm = Annotated[
    str | None,
    typer.Option(metavar="|".join(THREAT_MODELS), help=f"The threat model, or {FACTORY}."),
]
Eps = Annotated[
    str | None,
    typer.Option(
        metavar="RADIUS",
        help="For pixels in [0, 1], such as 8/255. Under l0 a count, and under patch the side.",
    ),
]
Threats = Annotated[
    str | None,
    typer.Option(metavar="NORM:RADIUS,…", help="A union, such as linf:8/255,l2:0.5."),
]
Radii = Annotated[str | None, typer.Option(metavar="A,B,…", help="More radii, for a curve.")]
Minimum = Annotated[
    bool, typer.Option("--minimum", help="Find each image's smallest adversarial radius.")
]
Budget = Annotated[
    float, typer.Option(metavar="X", help="Scales the work of the strong suite and of --minimum.")
]
TransferFrom = Annotated[
    str | None,
    typer.Option(metavar="SUBJECT", help="Attack this run, checkpoint or model instead."),
]
Surrogate = Annotated[
    str | None,
    typer.Option(metavar="SUBJECT", help="Take the gradients from this run, file or model."),
]
Queries = Annotated[
    int | None,
    typer.Option(metavar="N", help="Only query the model, at most so often for each image."),
]
Corruptions = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Also test on CIFAR-10-C, ImageNet-C or the like."),
]
Goal = Annotated[
    str | None,
    typer.Option(
        metavar="GOAL",
        help=f"What counts as broken: multi-label, regression:TOLERANCE or {FACTORY}. By default "
        "any wrong class.",
    ),
]
TargetClass = Annotated[
    str | None,
    typer.Option("--target", metavar="CLASS|random", help="The class to turn images into."),
]
Bits = Annotated[
    int | None, typer.Option(metavar="8", help="Count only images that a PNG file can hold.")
]
Measure = Annotated[
    list[str] | None,
    typer.Option(metavar=FACTORY, help="A measurement of your own, to add to the report."),
]
Figure = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw accuracy by radius as .pdf, .svg or .png.")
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
    typer.Argument(
        metavar="[RUN_DIR | CHECKPOINT | FILE.onnx]", help="A path or URL, or a model's name."
    ),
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
        help=f"A suite ({', '.join(SUITES)}), an attack ({', '.join(EVALUATION_ATTACKS)}), "
        f"{FACTORY}, or a list of those with commas between.",
    ),
]
Limit = Annotated[int | None, typer.Option(metavar="N", min=1, help="Take only so many images.")]
Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the figures here.")
]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page here.")]
State = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Keep finished work here, and not in the cache.")
]
Files = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A list of the images to take, by line.")
]
CropFraction = Annotated[
    float | None, typer.Option(help="Resize to size / this, before the centre is cropped.")
]
Preprocess = Annotated[bool, typer.Option(help="Resize and crop as the model expects.")]
Device = Annotated[
    str | None, typer.Option(metavar="cpu|cuda|cuda:N", help="By default CUDA, where there is one.")
]
Devices = Annotated[
    int | None,
    typer.Option(min=1, help="Processes to use: one for each GPU, or CPU processes without one."),
]
TrustCode = Annotated[
    bool,
    typer.Option("--trust-code", help="Run the code in someone else's run, .pt2 or TorchScript."),
]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
Channels = Annotated[
    int | None, typer.Option(metavar="N", help="Of the images, for small-cnn or a factory. [3]")
]


def keywords(context: typer.Context) -> dict[str, Any]:
    """A command's options under the names of their flags, which its function takes as keywords."""
    given = {}
    for parameter in context.command.params:
        if parameter.param_type_name == "option":
            keyword = parameter.opts[0].removeprefix("--").replace("-", "_")
            value = context.params[str(parameter.name)]
            # A flag that can be repeated is an empty tuple when it is left out.
            given[keyword] = None if value == () else value
    return given
