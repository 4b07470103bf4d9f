import ast
import importlib
import inspect
import operator
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import toys
import typer

import fnrobust
from fnrobust import config
from fnrobust.cli import app
from fnrobust.config.commands._request import Flags

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


FILE = re.compile(r"# In (\w+\.\w+)\n")  # The first line of a block that belongs to a file.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    text = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_commands_parse(page, tmp_path, monkeypatch, request):
    if page.name == "training.md":
        request.getfixturevalue("closing")
    if page.name == "signing-off.md":
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for text in blocks(page, "(?:python|toml)"):
        if named := FILE.match(text):
            with Path(named[1]).open("a", encoding="utf-8") as file:
                file.write(text)
    code = [text for text in blocks(page, "python") if not FILE.match(text)]
    exec(compile("\n".join(code), page, "exec"), {})
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)
    for text in blocks(page, "toml"):
        Path("c.toml").write_text(text, encoding="utf-8")
        assert config.load("c.toml") != config.load()
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("fnrobust "):
            name, *args = shlex.split(line, comments=True)[1:]
            params = typer.main.get_command(app).commands[name].make_context(name, args).params
            if name == "train":
                file = ROOT / str(params["recipe"])
                given = {**params, "set": params["settings"]}
                flags = Flags(**{k: given[k] for k in inspect.signature(Flags).parameters}).values()
                config.load(file if file.exists() else params["recipe"], flags)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@pytest.mark.parametrize(
    ("name", "script"),
    [("configuration.md", "generate.py"), ("reference.md", "generate_reference.py")],
)
def test_a_generated_page_is_current(name, script):
    written = runpy.run_path(str(ROOT / "docs" / script))["page"]()
    is_current = (ROOT / "docs" / name).read_text("utf-8") == written
    assert is_current, f"Run: python docs/{script}"


def test_every_public_name_is_in_the_reference_with_a_docstring():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))
    assert generator["undocumented"]() == []
    page = generator["page"]()
    for module in generator["public_modules"]():
        for name in set(importlib.import_module(module).__all__) - {"__version__"}:
            assert f"### {module.removeprefix('fnrobust.')}.{name}\n" in page


def test_the_references_signatures_are_those_that_python_sees():
    page, checked = (ROOT / "docs" / "reference.md").read_text("utf-8"), 0
    pattern = r"^### ([\w.]+)\n\n```py\n(?:class )?\w+(\(.*?)\n```"
    for name, written in re.findall(pattern, page, re.M | re.S):
        thing = operator.attrgetter(name.removeprefix("fnrobust."))(fnrobust)
        if inspect.isclass(thing) and ":" not in written:  # It shows the bases.
            continue
        shown = ast.parse(f"def f{' '.join(written.split())}: ...").body[0].args
        real = [p for p in inspect.signature(thing).parameters.values() if p.name[0] != "_"]
        keywords = [p.name for p in real if p.kind == p.KEYWORD_ONLY]
        plain = [p.name for p in real if p.kind <= p.POSITIONAL_OR_KEYWORD]
        assert [a.arg for a in (*shown.posonlyargs, *shown.args)] == plain, name
        assert [a.arg for a in shown.kwonlyargs] == keywords, name
        defaults = [*shown.defaults, *filter(None, shown.kw_defaults)]
        assert len(defaults) == sum(p.default is not p.empty for p in real), name
        checked += 1
    assert checked > 150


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
