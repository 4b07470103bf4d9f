"""RobustBench's architectures, and recognising an architecture from its weights."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import toys

import fnrobust
from fnrobust import InputError, data, models, runs
from fnrobust.opening import find_model, open_model
from fnrobust.opening._recognize import recognize

ZOO = json.loads((Path(__file__).parents[1] / "known_answers" / "zoo.json").read_text("utf-8"))


def wave(name, shape):
    i = torch.arange(math.prod(shape))
    return (i * i % 9973 + zlib.crc32(name.encode()) % 1000).double().sin().view(shape)


def tensor(name, shape):
    if len(shape) > 1:
        return 2 * wave(name, shape) / math.sqrt(math.prod(shape[1:]))
    return wave(name, shape) / 4 + name.endswith(("weight", "running_var"))


def saved(entry, path, prefix=""):
    torch.save(
        {prefix + n: tensor(n, shape).float() for n, shape in ZOO[entry]["shapes"].items()}, path
    )
    return path


def opened(path, **choices):
    return open_model(find_model(None, weights=path, **choices), data.Preprocess())


def shapes_of(name, classes, size):
    models.model_names()  # Libraries must not be imported while the default device is meta.
    with torch.device("meta"):
        return models.create_model(models.ModelSpec(name, classes, size=size)).state_dict()


@pytest.mark.parametrize(
    ("entry", "name", "assumed"),
    [
        ("deepmind-wrn-16-2", "dm_wrn_16_2", "SiLU, the normalisation 0.4914"),
        ("deepmind-preact-resnet-18", "dm_preact_resnet18", "SiLU, the normalisation 0.4914"),
        ("trades-wrn-16-2", "wrn_16_2", "ReLU"),
    ],
)
def test_weights_alone_give_the_logits_of_robustbench(tmp_path, entry, name, assumed):
    given = {"normalization": "none"} if entry.startswith("trades") else {}
    model = opened(saved(entry, tmp_path / "w.pt", "module."), **given)
    assert model.name == name and f"assuming {assumed}" in model.weights
    logits = model.module.double()(0.5 + wave("x", (2, 3, 32, 32)) / 2)
    torch.testing.assert_close(logits, logits.new_tensor(ZOO[entry]["logits"]), rtol=0, atol=1e-5)


def test_what_the_user_or_the_file_says_is_not_assumed(tmp_path):
    path = saved("trades-wrn-16-2", tmp_path / "w.pt")
    model = opened(path, option=["act_layer=silu"], normalization="half", size=32)
    assert model.weights.endswith("recognised as wrn_16_2")
    assert isinstance(model.module.model.act, torch.nn.SiLU)
    torch.save(model.module.state_dict(), path)
    again = opened(path)
    assert again.normalization == "0.5,0.5,0.5/0.5,0.5,0.5" and "normalis" not in again.weights


def test_a_normalisation_that_the_file_cannot_tell_is_asked_for(cli, train, toy, tmp_path):
    path = saved("trades-wrn-16-2", tmp_path / "w.pt")
    for named in ([], ["--model=wrn_16_2"]):
        for result in (
            cli("evaluate", "--weights", path, "--data", toy, *named),
            cli("export", "--weights", path, "--out", tmp_path / "export", *named),
            train("--weights", path, *named),
        ):
            assert result.status == 2 and "--normalization" in result.err
            assert all(paper in result.err for paper in ("Rice2020", "Hendrycks2019", "Rony2019"))
    x, plain = wave("x", (2, 3, 32, 32)).float().abs(), opened(path, normalization="none").module
    torch.testing.assert_close(opened(path, normalization="half").module(x), plain(2 * x - 1))
    statistics = {"mu": torch.full((1, 3, 1, 1), 0.5), "sigma": torch.full((1, 3, 1, 1), 0.5)}
    torch.save({**torch.load(path), **statistics}, path)  # As RobustBench's classes hold them.
    torch.testing.assert_close(opened(path, model="wrn_16_2").module(x), plain(2 * x - 1))


def test_other_layouts_with_no_one_normalisation_ask_too(tmp_path):
    path = tmp_path / "w.pt"
    torch.save(models.create_model(models.ModelSpec("dm_wrn_10_1", 200)).state_dict(), path)
    for model in (None, "preact_resnet18", "resnet50_32", "xcit_s12"):
        with pytest.raises(InputError, match="do not say how their input was normalised"):
            opened(path, model=model)


def test_deepminds_networks_for_cifar100_get_its_normalisation(tmp_path):
    network = models.create_model(models.ModelSpec("dm_wrn_10_1", 100))
    torch.save(network.state_dict(), tmp_path / "w.pt")
    for model in (None, "dm_wrn_10_1"):
        found = opened(tmp_path / "w.pt", model=model).normalization
        assert found == "0.5071,0.4865,0.4409/0.2673,0.2564,0.2762"


def test_deepminds_wide_resnet_has_the_published_size():
    tensors = shapes_of("dm_wrn_28_10", 10, 32)
    assert (
        sum(t.numel() for n, t in tensors.items() if n.endswith(("weight", "bias"))) == 36_479_194
    )


@pytest.mark.parametrize(
    ("name", "classes", "size", "normalization", "options"),
    [
        ("convnext_tiny_convstem", 1000, 224, "none", {}),
        ("convnext_base_convstem", 1000, 224, "none", {}),
        ("convnext_iso_small_convstem", 1000, 224, "none", {}),
        ("vit_small_convstem", 1000, 224, "imagenet", {}),
        ("vit_medium_convstem", 1000, 256, "none", {}),
        ("xcit_s12", 1000, 224, None, {}),
        ("xcit_l12_h8", 100, 32, "cifar100", {"patch_size": 4}),
    ],
)
def test_the_published_layouts_are_recognised(name, classes, size, normalization, options):
    weights = {f"base_model.model.{n}": t for n, t in shapes_of(name, classes, size).items()}
    assert recognize(weights)[:4] == (name, options, normalization, size)


def test_the_commands_take_weights_alone(cli, train, toy, tmp_path):
    path = saved("deepmind-wrn-16-2", tmp_path / "w.pt")
    np.savez(tmp_path / "test.npz", images=toys.images(3)[0], labels=[0, 1, 9])
    result = cli("evaluate", "--weights", path, "--data", tmp_path / "test.npz", "--suite=clean")
    assert result.status == 0 and "dm_wrn_16_2" in result.out and "SiLU" in result.out
    short = {
        "train__epochs": 1,
        "data__limit": 16,
        "validation__every": 0,
        "execution__tuned": False,
    }
    result = train("--weights", path, "--attack=none", **short)
    assert "recognised as dm_wrn_16_2, assuming SiLU" in result.out
    assert runs.load_checkpoint(result.path / "last.safetensors").spec.std[0] == 0.2471
    assert "another architecture" in train("--weights", path, "--model=small-cnn", out="b").err
    torch.save(torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict(), path)
    with pytest.raises(InputError, match="Name it with --model"):
        fnrobust.evaluate(weights=path, data=toy)
