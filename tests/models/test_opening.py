"""From a name, a file or an object to an origin and an opened model."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import fnrobust
from fnrobust import InputError, data, models, runs
from fnrobust.migrate.checkpoint import FORMAT_VERSION, upgrade_checkpoint
from fnrobust.models import origins
from fnrobust.opening import FineTuning, find_model, open_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
IMAGES = data.Preprocess(size=(8, 8))
X = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "kind", "short_name"),
    [
        ("Small_CNN", origins.SmallCnn, "Small_CNN"),
        ("resnet18.a1_in1k", origins.Timm, "resnet18.a1_in1k"),
        ("timm/resnet18", origins.Timm, "timm/resnet18"),
        ("TorchVision/resnet18", origins.Torchvision, "TorchVision/resnet18"),
        ("HF:owner/name@main", origins.HuggingFace, "name"),
        ("hf:owner", origins.HuggingFace, "owner"),
        ("hf:net.py:make", origins.Factory, "hf"),
        ("missing/net.py:make", origins.Factory, "missing/net.py"),
        ("missing.nets:make", origins.Factory, "missing.nets"),
    ],
)
def test_a_name_is_parsed_without_fetching_or_running_anything(name, kind, short_name):
    origin = origins.parse_origin(name)
    assert (type(origin), origin.short_name) == (kind, short_name)


def test_a_folder_does_not_hide_an_architecture_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("resnet18", "mine"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
    assert isinstance(origins.parse_origin("resnet18"), origins.Timm)
    assert origins.parse_origin("mine").pinned().name == f"hf:{tmp_path.resolve()}/mine"


@pytest.mark.parametrize("route", ["weights", "checkpoint", "module"])
def test_evaluation_and_training_open_the_same_model(route, tmp_path):
    spec = models.ModelSpec(classes=3, size=8, mean=(0.3,), std=(0.2,))
    module = models.create_model(spec, seed=1).eval()
    torch.save(module.state_dict(), tmp_path / "weights")
    saved = runs.Checkpoint(spec, IMAGES, [*"abc"], dict(module.state_dict()))
    runs.save_checkpoint(tmp_path / "checkpoint", saved)
    if route == "module":
        source = find_model(module)
    else:
        source = find_model("small-cnn", weights=tmp_path / route)
    for finetuning in (None, FineTuning()):
        opened = open_model(source, IMAGES, [*"abc"], pretrained=False, finetuning=finetuning)
        torch.testing.assert_close(opened.module.eval()(X), module(X))
        assert opened.is_callers_own == (route == "module")


def test_training_gives_deepminds_weights_for_cifar100_their_normalisation(tmp_path):
    network = models.create_model(models.ModelSpec("dm_wrn_10_1", 100))
    torch.save(network.state_dict(), tmp_path / "w.pt")
    source = find_model("dm_wrn_10_1", weights=tmp_path / "w.pt")
    opened = open_model(source, IMAGES, [*"abc"], pretrained=False, finetuning=FineTuning())
    assert opened.spec.mean == (0.5071, 0.4865, 0.4409)


def test_options_are_toml_or_else_text():
    given = ["patch_size=4", " act_layer = silu", "widths=[8, 16]"]
    expected = {"patch_size": 4, "act_layer": "silu", "widths": [8, 16]}
    assert find_model("small-cnn", option=given).options == expected
    with pytest.raises(InputError, match="KEY=VALUE"):
        find_model("small-cnn", option="patch_size")


def test_an_old_checkpoint_is_saved_again_in_todays_format(tmp_path):
    old = runs.load_checkpoint(FIXTURES / "v3" / "lora" / "last.safetensors")
    runs.save_checkpoint(tmp_path / "new", old)
    with safe_open(tmp_path / "new", "pt") as file:
        description = json.loads(file.metadata()["fnrobust.checkpoint"])
    assert description["format_version"] == FORMAT_VERSION
    assert description["spec"]["lora_on"] == "calls"
    assert upgrade_checkpoint(description, "new") == description
    with pytest.raises(InputError, match="Upgrade fnrobust"):
        upgrade_checkpoint({**description, "format_version": FORMAT_VERSION + 1}, "new")


def test_a_folder_of_transformers_is_described_as_a_model(tmp_path):
    hf = pytest.importorskip("transformers")
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    hf.ResNetForImageClassification(config).save_pretrained(tmp_path)
    assert fnrobust.info(tmp_path, size=8).facts["Classes"] == "2"
