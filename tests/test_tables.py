"""A part joins the library with one file and one row of a table."""

import json
import shutil
from pathlib import Path

import pytest
import toys

ROOT = Path(__file__).parent.parent
THREAT_MODEL = """
import torch
from ._norms import Linf

class Darker(Linf):
    norm = "darker"

    def project(self, z, x):
        return torch.minimum(super().project(z, x), x)
"""
ATTACK = """
from ._pgd import pgd_for_evaluation as search
"""
ADDITIONS = [
    (
        "threats/_table.py",
        "THREAT_MODELS",
        "darker",
        THREAT_MODEL,
        "ThreatKind(new.Darker, '', (0.2, 0.2, 0.2))",
    ),
    ("attacks/table.py", "ATTACKS", "twice", ATTACK, "AttackKind('', new.search, steps=2)"),
]


@pytest.mark.slow
def test_a_threat_model_and_an_attack_each_take_a_file_and_a_row(toy, tmp_path):
    package = shutil.copytree(ROOT / "fnrobust", tmp_path / "fnrobust")
    shutil.copytree(ROOT / "cli", package / "cli")
    for file, table, name, source, row in ADDITIONS:
        (package / file).with_name(f"_{name}.py").write_text(source)
        start = f"\n{table} = {{\n"
        added = f"\nfrom . import _{name} as new{start}{name!r}: {row},\n"
        text = (package / file).read_text("utf-8")
        (package / file).write_text(text.replace(start, added), "utf-8")

    def command(*arguments):
        toys.run("env", "-C", tmp_path, *toys.FNROBUST, *arguments)

    flags = toys.flags(toy, "run", train__epochs=4)
    command("train", *flags, "--norm=darker", "--attack=fgsm")
    command("evaluate", "run", "--suite=twice", "--json=report.json")
    report = json.loads((tmp_path / "report.json").read_text("utf-8"))
    assert (report["threat"]["norm"], report["threat"]["eps"]) == ("darker", 0.2)
    assert [stage["name"] for stage in report["stages"]] == ["twice"]
    assert report["robust_correct"] < report["clean_correct"] > 12
