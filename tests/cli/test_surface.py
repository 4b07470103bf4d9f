import inspect
import runpy
import sys
import tomllib
from pathlib import Path

import pytest
import toys
import typer

import fnrobust
from fnrobust.cli import app

ROOT = Path(__file__).parents[2]


def test_the_help_has_the_names_in_the_tables(cli):
    choices = runpy.run_path(str(ROOT / "docs" / "choices.py"))
    assert choices["PATH"].read_text("utf-8") == choices["text"](), "Run python docs/choices.py."
    assert "square" in cli("evaluate", "--help").out and "trades" in cli("train", "--help").out


@pytest.mark.parametrize(
    "name", ["train", "sweep", "evaluate", "certify", "compare", "export", "info"]
)
def test_the_flags_are_the_keywords_of_the_function(name):
    parameters = typer.main.get_command(app).commands[name].params
    flags = [each.opts[0] for each in parameters if each.param_type_name == "option"]
    _, *keywords = inspect.signature(getattr(fnrobust, name)).parameters
    assert {flag[2:].replace("-", "_") for flag in flags} == set(keywords) - {"keep_images"}


def test_help_does_not_import_torch():
    code = """import sys, fnrobust.cli
for args in (["-h"], ["evaluate", "-h"], ["train", "-h"]):
    fnrobust.cli.app(args, standalone_mode=False)
assert "torch" not in sys.modules"""
    assert "evaluate" in toys.run(sys.executable, "-c", code)


def test_the_import_contract_finds_every_way_to_a_private_name():
    pytest.importorskip("importlinter")
    from public_names import private_uses

    for code in (
        "from fnrobust.files import atomic",
        "from fnrobust.data.splits import find_splits",
        "from fnrobust.data import _layout",
        "from fnrobust.parallel import pick_device",
        "import fnrobust.runs.storage.folder",
        "from .._errors import choose",
        "def f():\n    from fnrobust import data as d\n    d._layout.find_splits()",
        "import fnrobust\nfnrobust._support.errors.choose()",
    ):
        assert private_uses(code), code
    assert not private_uses("import fnrobust\nfrom fnrobust import data\ndata.open_data().train")


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    folders = (path.parent.relative_to(ROOT) for path in ROOT.glob("fnrobust/**/__init__.py"))
    assert {"fnrobust.cli", *(".".join(f.parts) for f in folders)} == set(listed["packages"])
