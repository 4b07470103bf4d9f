"""`train` and `sweep` from Python, and parts of the user's own."""

import copy
import json
import shutil
import sys
import tomllib
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import assert_same_run, interrupted_at, rows

from fnrobust import InputError, config, data, models, runs
from fnrobust.models.origins import SmallCnn
from fnrobust.parallel import World

PIXELS, LABELS = toys.images(60)
X, Y = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS)
ON_CPU = {"execution.device": "cpu"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.Tanh(), nn.Linear(8, 3))


def test_the_function_and_the_command_make_the_same_run(trained, toy, tmp_path, capsys):
    settings = {"optimizer.lr": np.float64(0.01), **ON_CPU}
    run = config.train(data=toy, epochs=4, batch_size=16, out=tmp_path, set=settings, quiet=True)
    assert_same_run(tmp_path, trained)
    assert capsys.readouterr().out == "" and "Epoch 4/4" in (tmp_path / "log.txt").read_text()
    assert f"{run.history[-1]['val_robust_accuracy']:.1%}" in run._repr_html_()


@pytest.mark.parametrize(
    ("chosen", "kind", "keywords"),
    [
        ({"optimizer.name": "sgd"}, torch.optim.SGD, {"momentum": 0.9}),
        (
            {"optimizer.name": "torch/Adagrad", "optimizer.options.eps": 0.1},
            torch.optim.Adagrad,
            {"eps": 0.1},
        ),
    ],
)
def test_a_module_and_tensors_train_as_in_plain_pytorch(tmp_path, chosen, kind, keywords):
    """One batch holds all of the data, so its order does not matter."""
    module, plain = network(), network()
    settings = {**chosen, "optimizer.lr": 0.1, "optimizer.weight_decay": 0}
    settings |= {"schedule.shape": "constant", "schedule.warmup": 0, "attack.start": "none"}
    settings |= {"objective.smoothing": 0}
    given = {"data": {"train": (X, Y), "val": (X[:9], Y[:9])}, "attack": "fgsm", "eps": 0.03}
    out = tmp_path / "<b>"
    run = config.train(model=module, epochs=3, batch_size=60, out=out, set=settings, **given)
    optimizer = kind(plain.parameters(), 0.1, **keywords)
    for _ in range(3):
        x = X.clone().requires_grad_()
        (grad,) = torch.autograd.grad(nn.functional.cross_entropy(plain(x), Y), x)
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain((X + 0.03 * grad.sign()).clamp(0, 1)), Y).backward()
        optimizer.step()
    trained = run.module("last", ema=False)
    torch.testing.assert_close(trained.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)
    torch.testing.assert_close(module.state_dict(), network().state_dict(), rtol=0, atol=0)
    assert len(run.data.val) == 9 and "<b>" not in run._repr_html_()
    assert config.load(out / "config.toml").model.name == "<Python object: Sequential>"
    with pytest.raises(InputError, match="Pass it again"):
        config.train(out=out, resume=True)


def test_every_kind_of_data_gives_the_same_run_and_resumes(tmp_path, monkeypatch):
    def train(out, data, **more):
        return config.train(model=network(), data=data, epochs=1, out=tmp_path / out, **more)

    train("arrays", (X.numpy(), LABELS), batch_size=16)
    train("loader", DataLoader(TensorDataset(X, Y), batch_size=16, shuffle=True))
    with interrupted_at(monkeypatch, 2), pytest.raises(runs.Interrupted, match="resume=True"):
        train("dataset", TensorDataset(X, Y), batch_size=16)
    train("dataset", TensorDataset(X, Y), resume=True)
    for out in ("loader", "dataset"):
        assert_same_run(tmp_path / "arrays", tmp_path / out)
    batches = [(X[i : i + 20], Y[i : i + 20]) for i in (0, 20, 40)]
    assert train("generator", iter(batches), batch_size=16).history[0]["step"] == 3


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": len}, "name or an nn.Module"),
        ({"model": network(), "pretrained": True}, "model.pretrained acts"),
        ({"epochs": 1, "set": {"train.epochs": 2}}, "given twice"),
        ({"eps": [1]}, "must be a number"),
        ({"reset_optimizer": True}, "needs --resume"),
        ({"set": {"objective.options.x": 1}}, "nuat or free or a factory"),
        ({"set": ["optimizer.name=torch/adagard"]}, "Did you mean"),
        ({"set": ["optimizer.name=timm/adamp", "optimizer.options.delt=1"]}, "mean 'delta'"),
        ({"set": ["optimizer.name=torch/rprop", "optimizer.weight_decay=1"]}, "has none"),
    ],
)
def test_mistakes_are_refused(toy, tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        config.train(data=toy, out=tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()


def test_sweeps_from_python_stack_and_equal_the_command(cli, toy, tmp_path, capsys):
    given = {"data.source": toy, "train.epochs": 1, "train.batch_size": 16, **ON_CPU}
    done = config.sweep(grid={"seed": range(2), "eps": ["4/255"]}, out=tmp_path / "a", set=given)

    def make(point):
        return config.build(config.load("starter", {**given, **point, "threat.eps": "4/255"}))

    runs.sweep(make, {"train.seed": [0, 1]}, tmp_path / "b", world=World())
    assert capsys.readouterr().out.count("Training together") == 2
    flags = toys.flags(toy, tmp_path / "c", train__epochs=1)
    quiet = cli("sweep", "--grid=seed=0,1", "--eps=4/255", "--quiet", *flags)
    assert quiet.status == 0 and quiet.out == ""
    for other in ("b/train.seed=1", "c/seed=1"):
        assert_same_run(tmp_path / "a/seed=1,eps=4_255", tmp_path / other)
    assert list(done) == ["seed=0,eps=4_255", "seed=1,eps=4_255"]
    assert "eps=4/255" in done._repr_html_() and "image/svg" in done._repr_html_()


PARTS = """
from pathlib import Path

from fnrobust import attacks, optim, training

Path(__file__).with_suffix(".ran").touch()


def objective(attack, beta):
    return training.trades(attack, beta=beta)


def attack(threat, steps):
    return attacks.pgd(threat, steps=steps, step_size=threat.eps * 1.5 / steps)


def optimizer(lr, momentum):
    return optim.sgd(lr, momentum=momentum)


def threat(eps, scale):
    return attacks.l2(eps * scale)


def metrics(power):
    return lambda model, batch: {"label": batch.y**power}


def nothing(argument):
    return 3
"""


@pytest.fixture
def parts(tmp_path, monkeypatch):
    """The settings of one method: from factories, and from the names that mean the same."""
    (tmp_path / "my_parts.py").write_text(PARTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_parts", raising=False)
    file, both = tmp_path / "my_parts.py", {"optimizer__lr": 0.05, "train__epochs": 1}
    own = {"objective__name": f"{file}:objective", "objective__options__beta": 2}
    own |= {"attack__name": "my_parts:attack", "attack__options__steps": 3}
    own |= {"optimizer__name": f"{file}:optimizer", "optimizer__options__momentum": 0.5}
    own |= {"threat__norm": f"{file}:threat", "threat__options__scale": 2, "threat__eps": 0.25}
    named = {"objective__name": "trades", "objective__beta": 2, "attack__name": "pgd"}
    named |= {"attack__steps": 3, "optimizer__name": "sgd", "optimizer__momentum": 0.5}
    named |= {"optimizer__weight_decay": 0, "threat__norm": "l2", "threat__eps": 0.5}
    named |= {"objective__smoothing": 0}
    both |= {"validation__attack": "pgd", "validation__step_size": 0.1}
    return SimpleNamespace(file=file, own=own | both, named=named | both)


def test_factories_of_every_kind_match_the_named_parts_alone_and_stacked(
    train, cli, toy, tmp_path, parts
):
    named = train(out="named", **parts.named)
    metrics = {"metrics__name": f"{parts.file}:metrics", "metrics__options__power": 2}
    own = train(**parts.own, **metrics)
    assert own.status == 0, own.err
    assert_same_run(own.path, named.path, 1e-5)
    (row,), (expected,) = rows(own.path), rows(named.path)
    assert row["val_robust_accuracy"] == expected["val_robust_accuracy"]
    labels = config.build(config.load(named.path / "config.toml")).validation.source.labels
    assert row["val_label"] == pytest.approx(np.mean(labels**2))
    result = cli("sweep", "--grid=seed=0,1", *toys.flags(toy, tmp_path / "sweep", **parts.own))
    assert "Training together" in result.out and "in turn" not in result.out
    assert_same_run(tmp_path / "sweep/seed=0", named.path, 1e-3)


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("threat__norm", "ThreatModel"),
        ("attack__name", "an attack"),
        ("optimizer__name", "Transform"),
        ("objective__name", "bjective"),
    ],
)
def test_a_factory_that_gives_the_wrong_thing_is_named(train, parts, key, reason):
    result = train(**{key: f"{parts.file}:nothing"}, threat__eps=0.1)
    assert result.status == 2 and reason in result.err and not result.path.exists()


def test_an_objective_of_ones_own_may_read_no_labels_as_fare_does(tmp_path):
    (tmp_path / "own.py").write_text("from fnrobust.training import fare")
    given = {"model": network(), "data": (X, Y), "epochs": 1, "batch_size": 20, "quiet": True}
    own = {"objective.name": f"{tmp_path}/own.py:fare", "objective.labels": False}
    config.train(out=tmp_path / "own", set={**own, "optimizer.lr": 1e-5}, **given)
    config.train(out=tmp_path / "named", set={"objective.name": "fare"}, **given)
    assert_same_run(tmp_path / "own", tmp_path / "named")


def test_a_stored_configuration_cannot_authorise_its_code(train, cli, parts, tmp_path, monkeypatch):
    mine = train(**parts.own).path
    assert cli("train", "--resume", "--out", mine, "--epochs=2").status == 0
    sent = shutil.copytree(mine, tmp_path / "sent")
    (theirs := tmp_path / "theirs.py").write_text(PARTS)
    text = (sent / "config.toml").read_text().replace(f"{parts.file}:optim", f"{theirs}:optim")
    (sent / "config.toml").write_text(text)
    for command in (["--resume", "--out", sent], [sent / "config.toml", "--out", tmp_path / "b"]):
        result = cli("train", *command)
        assert result.status == 2 and "--trust-code" in result.err
        assert not theirs.with_suffix(".ran").exists()
    stored = config.load(sent / "config.toml")
    with pytest.raises(InputError, match="trust_code"):
        config.build(stored)
    assert not theirs.with_suffix(".ran").exists()
    assert cli("train", *command, "--trust-code").status == 0

    parts.file.write_text(PARTS.replace("beta=beta", "beta=2 * beta"))
    result = cli("train", "--resume", "--out", mine, "--epochs=3")
    assert result.status == 2 and "the file of objective.name" in result.err


def test_a_stored_sweep_cannot_authorise_its_code(cli, toy, parts, tmp_path):
    plan = {"format_version": 1, "max_stack": 2, "layers": [{"values": {}, "is_recipe": False}]}
    plan["axes"] = {"optimizer.name": {"x": {"optimizer.name": f"{parts.file}:optimizer"}}}
    (tmp_path / "sweep.json").write_text(json.dumps(plan))
    result = cli("sweep", "--resume-if-exists", "--out", tmp_path)
    assert result.status == 2 and "--trust-code" in result.err
    assert not parts.file.with_suffix(".ran").exists()


def test_a_recipe_keeps_the_model_options_that_apply_and_says_what_it_assumes(caplog):
    kept = config.load("cifar10-trades-generated", {"model.name": "preact_resnet18"})
    assert kept.model.options == {"act_layer": "silu"} and not caplog.messages
    some = config.load("cifar10-xcit", {"model.name": "resnet10t"})
    assert some.model.options == {"drop_path_rate": 0.05} and "patch_size = 4" in caplog.text
    caplog.clear()
    config.load("cifar10-pgd", {"data.source": "data/CIFAR-10"})
    config.load("cifar10-pgd", {"data.source": "cifar100", "model.normalization": "data"})
    assert not caplog.messages
    config.load("cifar10-pgd", {"data.source": "cifar100"})
    assert "normalisation, cifar10, is kept" in caplog.text


def test_a_run_keeps_what_its_recipe_meant_when_it_began(cli, toy, tmp_path):
    command = ["train", "cifar10-trojanzoo-fgsm", "--model=small-cnn", *toys.flags(toy, tmp_path)]
    former = ["optimizer.clip=5", "objective.clean_pass=false", "data.stratified=false"]
    assert cli(*command, "--set=train.epochs=1", *[f"--set={s}" for s in former]).status == 0
    assert cli(*command, "--resume-if-exists").status == 0 and len(rows(tmp_path)) == 2
    assert config.load(tmp_path / "config.toml").optimizer.clip == 5
    assert "clip is 1" in cli(*command, "--resume", "--set=optimizer.clip=1").err


def test_a_named_model_brings_its_crop_mode(tmp_path, monkeypatch):
    toys.write_folders(tmp_path, count=6, side=300)
    own = models.model_defaults("resnet10t")
    for mode in ("center", "squash", "border"):
        defaults = own._replace(size=(16, 16), crop_mode=mode)
        monkeypatch.setattr(SmallCnn, "defaults", lambda self, found=defaults: found)
        built = config.build(config.load(None, {"data.source": tmp_path}))
        preprocess = built.loader.preprocess
        assert (preprocess.squash, preprocess.border) == (mode == "squash", mode == "border")
        assert f'crop_mode = "{mode}"' in built.files["config.toml"]


class Named(nn.Module):
    def forward(self, x):
        return {"logits": x}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "wrapped",
    [
        lambda net: nn.Sequential(*net, Named()),
        torch.jit.script,
        lambda net: nn.Sequential(net[0], torch.nn.utils.weight_norm(net[1]), *net[2:]),
    ],
    ids=["dictionary", "script", "weight_norm"],
)
def test_modules_as_people_write_them_train_and_come_back(tmp_path, wrapped):
    run = config.train(model=wrapped(network()), data=(X, Y), epochs=1, batch_size=8, out=tmp_path)
    (batch,) = data.eval_batches(run.data.val, data.Preprocess(), 100)
    output = run.module("last", ema=False)(
        batch.x if batch.x.is_floating_point() else batch.x / 255
    )
    logits = output["logits"] if isinstance(output, dict) else output
    loss = nn.functional.cross_entropy(logits, batch.y)
    assert loss.item() == pytest.approx(run.history[0]["val_loss"], abs=1e-5)


def test_saving_memory_changes_no_result(tmp_path):
    def passes(out, **settings):
        first, count = network(), []
        first[2].register_forward_pre_hook(lambda *_: count.append(None))
        given = {"model": nn.Sequential(first, nn.Linear(3, 3)), "data": (X, Y), "epochs": 1}
        config.train(out=tmp_path / out, set=settings, batch_size=16, **given)
        return len(count)

    frugal = {"execution.recompute": True, "execution.ema_on_cpu": True}
    assert passes("frugal", **frugal) > passes("plain")
    assert_same_run(tmp_path / "frugal", tmp_path / "plain", 1e-5)


COUNTING = """
import torch
from fnrobust import training


def objective(attack):
    plain = training.adversarial(attack)

    def loss(forward, batch, key):
        visits = batch.memory["visits"] + 1
        return *plain.loss(forward, batch, key), {"visits": visits, "label": batch.y}

    def memory(sizes):
        return {"visits": torch.zeros(()), "label": torch.tensor(-1)}

    return training.Objective(plain.prepare, loss, memory)
"""


@pytest.mark.parametrize("grid", [None, {"seed": [0, 1]}])
def test_an_objectives_memory_is_saved_resumed_and_stacked(tmp_path, monkeypatch, capsys, grid):
    (tmp_path / "counting.py").write_text(COUNTING)
    given = {"data": {"train": (X, Y), "val": (X[:6], Y[:6])}, "model": network(), "epochs": 2}
    given |= {"set": {"objective.name": f"{tmp_path}/counting.py:objective"}, "batch_size": 20}
    work = partial(config.sweep, grid=grid) if grid else config.train
    with interrupted_at(monkeypatch, 4), pytest.raises(runs.Interrupted):
        work(out=tmp_path / "out", **given)
    work(out=tmp_path / "out", resume=True, **given)
    assert "in turn" not in capsys.readouterr().out
    state = load_file(tmp_path / "out" / ("seed=1" if grid else "") / "state.safetensors")
    kept = {name.rpartition("/")[2]: t for name, t in state.items() if name.startswith("objective")}
    assert kept["visits"][:60].tolist() == [2] * 60 and kept["label"][:60].tolist() == Y.tolist()


def test_wandb_gets_the_whole_configuration_and_the_steps(train, monkeypatch):
    calls, logged = [], []
    run = SimpleNamespace(log=lambda row, step, **_: logged.append(step), url=None, finish=list)
    wandb = SimpleNamespace(init=lambda **given: calls.append(given) or run, Settings=dict)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    path = train(output__trackers="wandb", output__log_every=4).path
    stored = tomllib.loads((path / "config.toml").read_text())
    del stored["format_version"]
    sent = calls[0]["config"]
    assert all(sent[name].keys() >= section.keys() for name, section in stored.items())
    assert sent["optimizer"]["lr"] == 0.003 and logged == [4, 6, 8, 12, 12]


@pytest.mark.slow
def test_a_module_trains_on_two_processes_as_on_one(tmp_path):
    settings = {"threat.norm": "l2", "optimizer.name": "sgd", **ON_CPU}
    given = {"model": network(), "data": (X, Y), "epochs": 1, "batch_size": 16, "set": settings}
    two = config.train(**copy.deepcopy(given), devices=2, out=tmp_path / "two")
    config.train(**given, out=tmp_path / "one")
    alone = load_file(tmp_path / "one" / "last.safetensors")["1.weight"]
    torch.testing.assert_close(two.module("last", ema=False)[1].weight, alone, rtol=0, atol=1e-4)
