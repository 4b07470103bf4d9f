"""`fnrobust export`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fnrobust import InputError, RunError
from fnrobust._files import atomic, check_writable, write_text

from . import _options as option
from ._console import out as console

FORMAT_VERSION = 1

_FILES = ("weights.pt", "model.pt2", "model.json")


def export(
    target: option.Target = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default export/ in the run's folder.")
    ] = None,
    model: option.Model = None,
    checkpoint: option.Which = None,
    ema: option.Ema = None,
) -> None:
    """Write a model in forms that load without fnrobust.

    model.pt2 is a torch.export program from [0, 1] images to logits, for any batch size.
    weights.pt is the network's state dictionary. model.json has the rest.
    """
    import torch

    from fnrobust.models._normalize import network_of

    from ._subject import Choice, from_checkpoint, saved_checkpoint

    choice = Choice(target=target, model=model, checkpoint=checkpoint, ema=ema)
    if not (saved := saved_checkpoint(choice)):
        raise InputError("Name the run or the checkpoint to export.")
    if out is None:
        out = Path(str(target), "export") if Path(str(target)).is_dir() else Path("export")
    weights, program, description = (out / name for name in _FILES)
    if taken := [name for name in _FILES if (out / name).exists()]:
        raise InputError(f"{out} already holds {taken[0]}. Delete it, or choose another --out.")
    subject = from_checkpoint(choice, *saved)
    preprocess, module = saved[1].preprocess, subject.module.requires_grad_(False)
    if preprocess.size is None:
        raise InputError("This checkpoint records no image size, which an exported program needs.")
    check_writable(weights)
    x = torch.linspace(0, 1, 3 * preprocess.channels * preprocess.size[0] * preprocess.size[1])
    x = x.view(3, preprocess.channels, *preprocess.size)
    with atomic(weights) as partial:
        torch.save(dict(network_of(module).state_dict()), partial)
    facts = {
        "format_version": FORMAT_VERSION,
        "model": subject.name,
        "normalization": subject.normalization,
        "preprocessing": asdict(preprocess),
        "classes": subject.classes,
        **subject.info,
    }
    write_text(description, json.dumps(facts, indent=1, ensure_ascii=False) + "\n")
    try:
        exported = torch.export.export(
            module, (x[:2].clone(),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
        )
        torch.testing.assert_close(exported.module()(x), module(x), rtol=1e-3, atol=1e-3)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
        raise RunError(
            f"Wrote {weights}, but torch.export cannot capture this model. {cause}"
        ) from error
    with atomic(program) as partial, partial.open("wb") as file:
        torch.export.save(exported, file)
    console.print(f"Exported the {subject.weights}.")
    console.print(f"torch.export.load({str(program)!r}).module() takes images in [0, 1].")
    console.print(
        f"torch.load({str(weights)!r}) lacks the normalisation, which is {subject.normalization}."
    )
