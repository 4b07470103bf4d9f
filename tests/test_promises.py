"""What released programs and stored files rely on. Run this file to pin what is new."""

import dataclasses
import importlib
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import typer

from fnrobust import config, data, runs
from fnrobust.cli import app
from fnrobust.config._values import options

PINNED = Path(__file__).with_name("api.txt")
PACKAGES = "attacks config data evaluation models optim parallel random runs training tree"
FIXTURES = sorted(Path(__file__).with_name("fixtures").glob("v*"))


def described(name, thing):
    """A line for the name, and one for each argument, field and method."""
    yield name
    if inspect.isclass(thing):
        for member, value in vars(thing).items():
            if not member.startswith("_") and (
                inspect.isfunction(value) or isinstance(value, property)
            ):
                yield from described(f"{name}.{member}", value)
    built = inspect.isclass(thing) and (
        dataclasses.is_dataclass(thing) or hasattr(thing, "_fields") or thing is data.Loader
    )
    if inspect.isfunction(thing) or built:
        for i, each in enumerate(inspect.signature(thing).parameters.values()):
            place = "keyword" if each.kind == each.KEYWORD_ONLY else i
            plain = isinstance(each.default, (int, float, str, tuple, type(None)))
            default = (
                "" if each.default is each.empty else f" = {each.default!r}" if plain else " = …"
            )
            yield f"{name}({place}: {each.name}{default})"


def surface():
    for package in ["fnrobust", *[f"fnrobust.{name}" for name in PACKAGES.split()]]:
        module = importlib.import_module(package)
        for name in module.__all__:
            yield from described(f"{package}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (
            f"fnrobust {name} {flag}" for p in command.params for flag in p.opts + p.secondary_opts
        )
    yield from (f"option {key} = {option.default!r}" for key, option in options().items())
    yield from (f"recipe {name}" for name in config.recipes())


def test_the_public_surface_is_the_pinned_one():
    pinned, now = set(PINNED.read_text("utf-8").splitlines()), set(surface())
    assert not pinned - now, "These were released, and must keep working."
    assert not now - pinned, "These are new. If they are to be kept for good, pin them."


@pytest.mark.parametrize("stored", FIXTURES, ids=lambda path: path.name)
def test_what_was_stored_still_opens_and_resumes(cli, stored, tmp_path):
    report, run = json.loads((stored / "report.json").read_text("utf-8")), tmp_path / "run"
    checkpoint = runs.load_checkpoint(stored / "run" / "best.safetensors")
    source = data.open_test("fashion-mnist-sample", limit=report["n"])
    (batch,) = data.eval_batches(source, checkpoint.preprocess, report["n"])
    with torch.no_grad():
        assert (
            checkpoint.module()(batch.x / 255).argmax(1).tolist()
            == report["examples"]["clean_predictions"]
        )
    compared = cli("compare", stored / "report.json", stored / "run", "--limit", report["n"])
    assert re.search(r"robust \+0.00 points", compared.out)

    shutil.copytree(stored / "run", run)
    assert "Resuming" in cli("train", "--resume", "--out", run).out
    assert cli("train", stored / "run" / "config.toml", "--out", tmp_path / "again").status == 0
    expected = (stored / "finished.jsonl").read_text().splitlines()[-1]
    for folder in (run, tmp_path / "again"):
        last = (folder / "metrics.jsonl").read_text().splitlines()[-1]
        assert json.loads(last)["train_loss"] == pytest.approx(
            json.loads(expected)["train_loss"], rel=5e-3
        )


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", encoding="utf-8")
