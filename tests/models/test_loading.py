import argparse
import datetime
import enum
import importlib
import os
import sys
from collections import OrderedDict, defaultdict, deque
from functools import partial
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from fnrobust import InputError, random
from fnrobust.models import (
    ModelSpec,
    create_model,
    finetune_from,
    load_weights,
    read_weights,
    resize_positions,
)

X = random.uniform(random.key(0), (3, 3, 8, 8))


def cnn(seed=0, **settings):
    return create_model(ModelSpec(**{"size": 8, **settings}), seed=seed).eval()


def vit(size, seed=0, classes=10):
    options = {"depth": 1, "embed_dim": 16}
    return create_model(ModelSpec("vit_small_cifar", classes, 3, size, options=options), seed=seed)


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.base_model."]
)
@pytest.mark.parametrize("holder", [None, "model_state_dict", "state_dict_ema", "state_dict"])
def test_wrapped_and_prefixed_weights_load(tmp_path, prefix, holder):
    weights = {prefix + name: t for name, t in cnn(1).state_dict().items()}
    content = {holder: weights, "epoch": 3, "args": argparse.Namespace(lr=1)} if holder else weights
    torch.save(content, tmp_path / "w.pt")
    assert torch.equal(load_weights(cnn(), tmp_path / "w.pt")(X), cnn(1)(X))


def prefixed(prefix, weights):
    return {prefix + name: t for name, t in weights.items()}


@pytest.mark.parametrize("zipped", [True, False])
def test_plain_data_beside_the_weights_is_passed_over(tmp_path, zipped):
    beside = {
        "best": np.float64(0.5),
        "counts": np.arange(6, dtype=np.int16).reshape(2, 3),
        "names": np.array(["a", None], dtype=object),
        "random": np.random.RandomState(0).get_state(),
        "args": argparse.Namespace(out=Path("runs"), data=PureWindowsPath("C:/x"), n=np.int64(1)),
        "more": SimpleNamespace(when=datetime.datetime.now(datetime.UTC), steps=range(3)),
        "log": defaultdict(list, loss=[np.float32(1)]),
        "recent": deque([1, 2], 5),
        "version": torch.__version__,
        "score": torch.tensor(0.5),
    }
    content = {"model": cnn(1).state_dict(), **beside}
    torch.save(content, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    with torch.serialization.safe_globals([np.ndarray, np.dtype]):
        assert torch.equal(load_weights(cnn(), tmp_path / "w.pt")(X), cnn(1)(X))
        assert {np.ndarray, np.dtype} <= set(torch.serialization.get_safe_globals())
    assert torch.equal(load_weights(cnn(), tmp_path / "w.pt")(X), cnn(1)(X))


@pytest.mark.parametrize(
    "layout",
    [
        lambda w: {"state_dict": prefixed("net.", w), "optimizer_states": [{}], "epoch": 1},
        lambda w: {"state_dict": {**prefixed("a.b.", w), "loss_fn.weight": torch.ones(10)}},
        lambda w: {"swa": {**prefixed("module.", w), "n_averaged": torch.tensor(3)}},
        lambda w: {"checkpoint": {"best_weights": w}, "optimizer": {"step": torch.ones(1)}},
        lambda w: {name.replace("conv2.", "conv2._orig_mod."): t for name, t in w.items()},
        lambda w: {**w, "epoch": 3},
    ],
)
def test_a_layout_with_one_meaning_loads(tmp_path, layout):
    torch.save(layout(cnn(1).state_dict()), tmp_path / "w.pt")
    assert torch.equal(load_weights(cnn(), tmp_path / "w.pt")(X), cnn(1)(X))


def test_a_layout_with_two_meanings_is_refused(tmp_path):
    weights = cnn(1).state_dict()
    torch.save({"teacher": weights, "student": weights}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="several dictionaries of weights: teacher, student"):
        read_weights(tmp_path / "w.pt")
    with pytest.raises(InputError, match="do not fit"):
        load_weights(cnn(), {**prefixed("net.", weights), "temperature": torch.ones(1)})


MEAN, STD = torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1), torch.tensor([0.5, 0.6, 0.7]).view(3, 1, 1)


def robustness_layout(weights):
    statistics = {"new_mean": MEAN, "new_std": STD}
    return {
        **prefixed("module.normalizer.", statistics),
        **prefixed("module.model.", weights),
        **prefixed("module.attacker.normalize.", statistics),
        **prefixed("module.attacker.model.", weights),
    }


@pytest.mark.parametrize(
    "layout",
    [
        robustness_layout,
        lambda w: {"0.mean": MEAN, "0.std": STD, **prefixed("1.", w)},
        lambda w: {"mu": MEAN[None], "sigma": STD[None], **prefixed("net.", w)},
    ],
)
def test_a_wrappers_normalisation_is_applied(tmp_path, layout):
    torch.save({"model": layout(cnn(1).state_dict()), "epoch": 9}, tmp_path / "w.pt")
    loaded = load_weights(cnn(), tmp_path / "w.pt")
    torch.testing.assert_close(loaded(X), cnn(1)((X - MEAN) / STD))


def test_the_robustness_package_saves_with_dill(tmp_path):
    content = {"model": robustness_layout(cnn(1).state_dict()), "log": [np.ones(2), np.float64(1)]}
    torch.save(content, tmp_path / "w.pt", pickle_module=pytest.importorskip("dill"))
    loaded = load_weights(cnn(), tmp_path / "w.pt")
    torch.testing.assert_close(loaded(X), cnn(1)((X - MEAN) / STD))


def test_a_networks_own_statistics_stay_in_it():
    source, module = cnn(1), cnn()
    for each, scale in ((source, 1), (module, 0)):
        each.register_buffer("mean", MEAN * scale)
        each.register_buffer("std", STD * scale)
    assert load_weights(module, prefixed("net.", source.state_dict())) is module
    assert torch.equal(module.mean, MEAN)


def test_normalisation_in_the_file_replaces_the_models_own(tmp_path):
    saved = cnn(1, mean=(0.1, 0.2, 0.3), std=(0.5,))
    save_file({f"module.{n}": t for n, t in saved.state_dict().items()}, tmp_path / "any.name")
    for module in (cnn(), cnn(mean=(0.9,), std=(2,))):
        assert torch.equal(load_weights(module, tmp_path / "any.name")(X), saved(X))


def test_a_networks_own_part_named_model_keeps_its_prefix():
    def make(seed):
        return nn.Sequential(OrderedDict(model=cnn(seed)))

    weights = {f"module.{name}": t for name, t in make(1).state_dict().items()}
    assert torch.equal(load_weights(make(0), weights)(X), cnn(1)(X))


def test_every_mismatch_is_named_and_nothing_is_loaded():
    weights, module = cnn(1, classes=4).state_dict(), cnn()
    weights["extra.weight"] = weights.pop("bn2.running_var")
    with pytest.raises(
        InputError, match=r"Missing: bn2.running_var.*extra.weight.*head.weight \(4"
    ):
        load_weights(module, weights)
    assert torch.equal(module(X), cnn()(X))


def test_live_and_averaged_weights_are_told_apart(tmp_path):
    path = tmp_path / "w.pt"
    torch.save({"model": {"a": torch.zeros(1)}, "state_dict_ema": {"a": torch.ones(1)}}, path)
    assert [read_weights(path, ema=ema)["a"].item() for ema in (None, False, True)] == [0, 0, 1]
    torch.save({"a": torch.zeros(1)}, path)
    with pytest.raises(InputError, match="no dictionary of averaged"):
        read_weights(path, ema=True)


class Touch:
    """Unpickling one makes a file."""

    def __init__(self, path, function=Path.touch):
        self.path, self.function = path, function

    def __reduce__(self):
        return self.function, (self.path,)


class Settings(dict):
    pass


class History(list):
    pass


class Mode(enum.Enum):
    MAX = 1

    @classmethod
    def of(cls, value):
        return cls(value)


@pytest.mark.parametrize("zipped", [True, False])
def test_objects_among_lightnings_hyperparameters_are_passed_over_unrun(tmp_path, zipped):
    settings = Settings(
        loss=nn.CrossEntropyLoss(torch.ones(10)),
        optimizer=partial(torch.optim.AdamW, lr=0.1),
        schedule=torch.optim.lr_scheduler.StepLR,
        activation=F.gelu,
        backbone=cnn(2),
        history=History([Mode.MAX, {Mode.MAX}, b"bytes"]),
        made=Touch(1, Mode.of),
        touch=Touch(tmp_path / "ran"),
        code=Touch(f"open({str(tmp_path / 'ran')!r}, 'w')", exec),
        class_weights={"of.cats": torch.ones(1)},
    )
    settings.note = "An attribute beside the items"
    weights = {**prefixed("net.", cnn(1).state_dict()), "loss.weight": torch.ones(10)}
    content = {"state_dict": weights, "hyper_parameters": settings, "callbacks": {Mode: {}}}
    torch.save(content, tmp_path / "w.ckpt", _use_new_zipfile_serialization=zipped)
    with torch.serialization.safe_globals([exec]):  # What the caller allows is not called either.
        assert torch.equal(load_weights(cnn(), tmp_path / "w.ckpt")(X), cnn(1)(X))
    assert not (tmp_path / "ran").exists()


def test_a_module_that_a_pickle_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "named_in_pickle.py").write_text("class Loss: ...")
    monkeypatch.syspath_prepend(tmp_path)
    loss = importlib.import_module("named_in_pickle").Loss()
    torch.save({"weights": cnn(1).state_dict(), "model": loss}, tmp_path / "w.pt")
    del sys.modules["named_in_pickle"]
    assert read_weights(tmp_path / "w.pt").keys() == cnn().state_dict().keys()
    assert "named_in_pickle" not in sys.modules


def test_a_pickle_that_would_run_code_is_refused_unrun(tmp_path):
    weights = cnn().state_dict()
    for content in (
        cnn(),
        {"model": Touch(tmp_path / "ran")},
        {"model": cnn(1), "teacher": weights},
        {"model": weights, "other": Touch(str(tmp_path / "ran"), os.mkdir)},
    ):
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(InputError, match="would run code"):
            read_weights(tmp_path / "w.pt")
    torch.save(weights, tmp_path / "w.pt", pickle_protocol=4)
    with pytest.raises(InputError, match="protocol above 2"):
        read_weights(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("kept", [0, 5, 40, -10])
def test_truncated_files_are_named(tmp_path, save, kept):
    path = tmp_path / "weights"
    save(cnn().state_dict(), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"weights is truncated"):
        read_weights(path)


def test_fine_tuning_replaces_the_real_head_and_reports_it():
    module, source = cnn(classes=3), cnn(1)
    report = finetune_from(module, {**source.state_dict(), "stray": torch.zeros(1)})
    assert (report.fresh, report.unused) == (["head.weight", "head.bias"], ["stray"])
    assert torch.equal(module.hidden.weight, source.hidden.weight)
    assert "Not loaded: head.weight, head.bias." in str(report)
    assert finetune_from(cnn(), source.state_dict()).fresh == []
    assert finetune_from(cnn(), source.state_dict(), new_head=True).fresh == report.fresh


def test_fine_tuning_fills_blurpool_and_split_batch_norm():
    source, module = cnn(1), cnn(blurpool=True, bn_splits=2)
    source.bn1.running_mean += 1
    report = finetune_from(module, source.state_dict())
    assert report.fresh == report.unused == []
    assert torch.equal(module.conv2.conv.weight, source.conv2.weight)
    assert torch.equal(module.bn1.aux_bn[0].running_mean, source.bn1.running_mean)


def test_fine_tuning_on_grey_images_keeps_the_logits():
    source, module = cnn(1), cnn(channels=1)
    assert finetune_from(module, source.state_dict()).resized == ["conv1.weight"]
    torch.testing.assert_close(module(X[:, :1]), source(X[:, :1].expand_as(X)))


def test_fine_tuning_refuses_another_architecture():
    with pytest.raises(InputError, match="another architecture"):
        finetune_from(cnn(), vit(8).state_dict())


def test_fine_tuning_installs_the_resized_positions():
    source, module = vit(8, seed=1), vit(20, classes=3)
    report = finetune_from(module, source.state_dict())
    assert report.resized == ["pos_embed"]
    assert torch.equal(module.pos_embed, resize_positions(source.pos_embed, 5))


@pytest.mark.parametrize("extra", [0, 1, 2])
def test_positions_are_resampled_as_an_image_and_extra_tokens_are_kept(extra):
    embedding = random.normal(random.key(0), (1, extra + 16, 3))
    resized, shifted = (resize_positions(embedding, 6, offset=offset) for offset in (0, 0.1))
    channel = embedding[0, extra:, 2].view(1, 1, 4, 4)
    expected = F.interpolate(channel, size=6, mode="bicubic", align_corners=False)
    torch.testing.assert_close(resized[0, extra:, 2], expected.flatten())
    assert torch.equal(resized[:, :extra], embedding[:, :extra])
    assert shifted.shape == resized.shape and not torch.allclose(shifted, resized)
    assert resize_positions(embedding, 4) is embedding
