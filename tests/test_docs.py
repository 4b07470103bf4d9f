import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import toys
import typer

from fnrobust import config
from fnrobust.cli import app
from fnrobust.config._request import request_of

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_its_commands_parse_and_its_links_lead_somewhere(
    page, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})
    for text in blocks(page, "toml"):
        Path("c.toml").write_text(text)
        assert config.load("c.toml") != config.load()
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("fnrobust "):
            name, *args = shlex.split(line, comments=True)[1:]
            params = typer.main.get_command(app).commands[name].make_context(name, args).params
            if name == "train":
                file = ROOT / str(params["recipe"])
                flags = request_of({**params, "set": params["settings"], "recipe": None}).flags
                config.load(file if file.exists() else params["recipe"], flags)
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link


def test_the_configuration_page_is_current():
    written = runpy.run_path(str(ROOT / "docs" / "generate.py"))["page"]()
    assert (ROOT / "docs" / "configuration.md").read_text("utf-8") == written


def test_the_step_built_by_hand_learns():
    assert runpy.run_path(str(ROOT / "examples" / "arwp_apgd_ema.py"))["loss"] < 1.5


@pytest.mark.slow
def test_an_attack_and_an_optimiser_from_outside_train_compiled():
    result = runpy.run_path(str(ROOT / "examples" / "own_attack_and_optimizer.py"))["result"]
    assert 0.45 < result.robust_accuracy < result.clean_accuracy


@pytest.mark.slow
def test_a_wheel_holds_only_fnrobust_and_trains_outside_the_checkout(tmp_path, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "*.safetensors", "build")
    )
    toys.run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
        source,
    )
    assert {p.name for p in site.iterdir() if p.suffix != ".dist-info"} == {"bin", "fnrobust"}
    for folder, installed in (
        (ROOT / "fnrobust", site / "fnrobust"),
        (ROOT / "cli", site / "fnrobust/cli"),
    ):
        files = [p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts]
        assert not [p for p in files if not (installed / p.relative_to(folder)).exists()]
    monkeypatch.chdir(tmp_path)
    code = "import fnrobust.cli as c; print(c.__file__); c.main(['train', '--epochs=1'])"
    output = toys.run(sys.executable, "-c", code, PYTHONPATH=str(site), CXX="none")
    assert str(site) in output and "Epoch 1/1" in output
