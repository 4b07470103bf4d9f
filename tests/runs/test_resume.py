"""Resuming rests on content, gives the same bits, and is never advised in a way that fails."""

import dataclasses
import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import toys
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import nn
from toys import FNROBUST, assert_same_run, interrupted_at, rows

from fnrobust import InputError, attacks, config, data, optim, runs, training
from fnrobust.parallel import World
from fnrobust.runs.loop.stepper import MetricSums

PIXELS, LABELS = toys.images(200)
SOURCE = data.arrays(PIXELS, LABELS, classes=list("abcde"))
RELEASED = Path(__file__).parents[1] / "fixtures" / "v1"


def method(
    lr,
    eps=0.1,
    *,
    norm=attacks.linf,
    steps=2,
    objective=training.adversarial,
    optimizer=lambda lr: optim.sgd(lr, momentum=0.9),
    **parts,
):
    attack = attacks.pgd(norm(eps), steps=steps)
    return training.Method(objective(attack), optimizer(lr), **{"ema": optim.ema(0.5), **parts})


def with_method(**changes):
    return {"method": lambda lr: method(lr, **changes)}


def fit(out, resume=False, reset_optimizer=False, **changes):
    usual = {
        "module": tiny.module(),
        "method": method,
        "loader": data.Loader(SOURCE, 100),
        "epochs": 2,
        "settings": {"lr": lambda step: 0.05 / (1 + step)},
        "validation": runs.Validation(SOURCE.limit(8), attacks.fgsm(attacks.linf(0.1))),
    }
    experiment = runs.Experiment(**usual | changes)
    how = {"resume": resume, "reset_optimizer": reset_optimizer, "progress": False}
    return runs.fit(experiment, out, world=World(), **how)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return Path(fit(tmp_path_factory.mktemp("finished")).out)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def one_image_changed():
    pixels = PIXELS.copy()
    pixels[101, 0, 0, 0] += 1  # An even sample of 64 passes this one by.
    return data.arrays(pixels, LABELS, classes=list("abcde"))


def with_relu():
    module = tiny.module()
    module[2] = nn.ReLU()
    return module


CHANGES = {
    "radius": (with_method(eps=0.101), "radius"),
    "norm": (with_method(norm=attacks.l2), "radius"),
    "steps": (with_method(steps=3), "attack"),
    "trades": (with_method(objective=training.trades), "attack|loss"),
    "smoothing": (with_method(objective=lambda a: training.adversarial(a, smoothing=0.1)), "loss"),
    "momentum": (with_method(optimizer=lambda lr: optim.sgd(lr, momentum=0.8)), "optimiser"),
    "decay": (
        with_method(optimizer=lambda lr: optim.sgd(lr, momentum=0.9, weight_decay=1e-4)),
        "optimiser",
    ),
    "adam": (with_method(optimizer=optim.adam), "another model, method"),
    "ema": (with_method(ema=optim.ema(0.6)), "average"),
    "sam": (with_method(perturbation=optim.sam(0.05)), "changed|another"),
    "hook": (with_method(gradient_hook=lambda grads, *_: grads), "gradient hook"),
    "schedule": ({"settings": {"lr": lambda step: 0.05 / (1 + 2 * step)}}, "setting lr"),
    "pixel": ({"loader": data.Loader(one_image_changed(), 100)}, "training data"),
    "order": ({"loader": data.Loader(SOURCE, 100, seed=1)}, "order"),
    "flip": ({"loader": data.Loader(SOURCE, 100, augment=data.Augment(flip=0.5))}, "flip"),
    "activation": ({"module": with_relu()}, "what the model computes"),
    "dropout": ({"module": tiny.module(dropout=0.5)}, "dropout"),
    "validation": (
        {"validation": runs.Validation(SOURCE.limit(8), attacks.fgsm(attacks.linf(0.2)))},
        "validation",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_experiment_is_refused_and_changes_nothing(finished, copy, name):
    changes, reason = CHANGES[name]
    with pytest.raises(InputError, match=reason):
        fit(copy, resume=True, **changes)
    for path in finished.iterdir():
        assert path.read_bytes() == (copy / path.name).read_bytes()


def test_the_same_experiment_in_other_words_goes_on(copy, tmp_path):
    same = {"module": tiny.module(seed=7), **with_method(eps=1 / 10)}
    fit(copy, resume=True, epochs=3, **same)
    fit(tmp_path / "whole", epochs=3)
    assert_same_run(copy, tmp_path / "whole")


def test_a_radius_among_the_settings_is_held_when_the_run_is_lengthened(tmp_path):
    fit(tmp_path, epochs=1, settings={"lr": 0.05, "eps": lambda step: 0.1})
    with pytest.raises(InputError, match="setting eps"):
        fit(tmp_path, resume=True, settings={"lr": 0.05, "eps": lambda step: 0.2})


def test_resuming_without_the_optimisers_state_equals_zeroing_it(copy, tmp_path):
    def forget(state, epoch):
        if epoch == 2:
            for leaf in tiny.tree.leaves(state.optimizer):
                leaf.zero_()

    fit(copy, resume=True, reset_optimizer=True, epochs=3)
    fit(tmp_path / "zeroed", epochs=3, before_epoch=forget)
    assert_same_run(copy, tmp_path / "zeroed")
    assert (
        rows(copy)[-1]["train_loss"] != fit(tmp_path / "kept", epochs=3).history[-1]["train_loss"]
    )
    with pytest.raises(InputError, match="state or None"):
        fit(tmp_path / "wrong", before_epoch=lambda state, epoch: state.params)


def test_a_reset_optimiser_may_be_another(train):
    assert train(train__epochs=1).status == 0
    other = {"optimizer__name": "sgd", "optimizer__lr": 0.02}
    assert "optimizer.name is sgd" in train("--resume", **other).err
    assert "threat.eps" in train("--resume", "--reset-optimizer", threat__eps=0.1).err
    result = train("--resume", "--reset-optimizer", **other)
    assert result.status == 0 and len(rows(result.path)) == 2
    assert config.load(result.path / "config.toml").optimizer.name == "sgd"


@pytest.mark.parametrize(
    ("old", "new"),
    [('eps = "8/255"', "eps = 0.1"), ("epochs = 4", "epochs = 5"), ('"apgd"', '"pgd"')],
)
def test_an_edited_configuration_is_refused(cli, trained, tmp_path, old, new):
    path = shutil.copytree(trained, tmp_path / "run") / "config.toml"
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    result = cli("train", "--resume", "--out", path.parent)
    assert result.status == 2 and "but was" in result.err


def test_a_released_run_keeps_its_split_and_its_radius(tmp_path):
    """It held out a plain random sample, and recorded its settings only in each epoch's line."""
    out = shutil.copytree(RELEASED / "run", tmp_path / "run")
    stored = config.load(out / "config.toml")
    assert not stored.data.stratified and config.load().data.stratified
    other = config.build(config.load(out / "config.toml", {"threat.eps": 0.06}))
    with pytest.raises(InputError, match="setting eps"):
        runs.fit(other, out, resume=True)


def test_the_probes_of_an_earlier_format_still_refuse_another_method(tmp_path):
    """A replaced part drops the configuration, so that only the probes can tell."""
    out = shutil.copytree(RELEASED.with_name("v4") / "run", tmp_path / "run")
    built = config.build(config.load(out / "config.toml"), world=World())

    def resume(method):
        experiment = dataclasses.replace(built, method=method)
        runs.fit(experiment, out, resume=True, world=World(), progress=False)

    with pytest.raises(InputError, match="changed: the attack or its radius"):
        resume(lambda **settings: built.method(**settings | {"eps": 2 * settings["eps"]}))
    resume(lambda **settings: built.method(**settings))
    with safe_open(out / "state.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fnrobust.state"])["format_version"] == 4


def test_a_metric_that_begins_within_an_epoch_gets_no_mean():
    """A run that an earlier release left within an epoch may gain metrics."""
    sums = MetricSums([{"loss": 3.0, "steps": 2.0}], skip_overflows=False)
    sums.add({"loss": torch.tensor(1.0), "top5_accuracy": torch.tensor(0.5)})
    assert sums.sums() == [{"loss": 4.0, "steps": 3.0}]


def test_a_program_resumes_a_run_from_before_the_split_was_stratified(toy, tmp_path, monkeypatch):
    def built(**more):
        given = {"data.source": toy, "train.epochs": 1, "train.batch_size": 16, **more}
        return config.build(config.load(None, given), world=World())

    before = built(**{"data.stratified": False})
    with interrupted_at(monkeypatch, 2), pytest.raises(runs.Interrupted):
        runs.fit(before, tmp_path / "run", world=World())
    assert data.digest(built().loader.source) != data.digest(before.loader.source)
    runs.fit(built(), tmp_path / "run", resume=True, world=World())
    runs.fit(before, tmp_path / "whole", world=World())
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_replaced_part_leaves_no_false_record(toy, tmp_path):
    built = config.build(config.load(None, {"data.source": toy, "train.epochs": 1}), world=World())
    plain = training.Method(training.standard(), optim.sgd(0.1))
    files = {**built.files, "mine.txt": "kept"}
    changed = dataclasses.replace(built, method=plain, settings={}, files=files)
    runs.fit(changed, tmp_path, world=World())
    assert not (tmp_path / "config.toml").exists() and (tmp_path / "mine.txt").exists()
    assert "apgd" not in (tmp_path / "log.txt").read_text("utf-8")
    checkpoint = runs.load_checkpoint(tmp_path / "last.safetensors")
    assert "threat" not in checkpoint.info and checkpoint.spec == built.spec

    for part in ({"epochs": 2}, {"seed": 1}, {"settings": {**built.settings, "eps": 0.2}}):
        assert not dataclasses.replace(built, **part).files
    assert dataclasses.replace(built, module=tiny.module()).spec is None
    assert dataclasses.replace(built, after_epoch=print).files == built.files
    slower = dataclasses.replace(built.execution, accumulate=2)
    kept = dataclasses.replace(built, execution=slower, output=runs.Output(keep_best=3))
    stored = tomllib.loads(kept.files["config.toml"])
    assert (stored["execution"]["accumulate"], stored["output"]["keep_best"]) == (2, 3)


@pytest.fixture(scope="module")
def grey(tmp_path_factory):
    """Kernels with one input channel have more than one way to be channels-last."""
    source, path = data.open_source("fashion-mnist-sample"), tmp_path_factory.mktemp("grey")
    np.savez(path / "data.npz", images=source.take(np.arange(110)), labels=source.labels[:110])
    return path / "data.npz"


def advised(message):
    return shlex.split(re.search(r"Continue with: fnrobust (.*)", message)[1])


@pytest.mark.parametrize("command", [["train"], ["sweep", "--grid=seed=0,1,2", "--max-stack=2"]])
def test_the_advice_after_an_interruption_ends_on_the_same_bits(
    cli, grey, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    flags = toys.flags(grey, tmp_path / "whole")
    assert cli(*command, *flags).status == 0
    with interrupted_at(monkeypatch, 8):
        stopped = cli(*command, *flags[1:], "--out", "it's here", "--resume-if-exists")
    assert stopped.status == 130 and cli(*advised(stopped.err)).status == 0
    for state in Path("whole").rglob("state.safetensors"):
        assert_same_run(state.parent, "it's here" / state.parent.relative_to("whole"))


def test_members_that_a_crash_left_behind_catch_up_to_the_same_bits(
    cli, grey, tmp_path, monkeypatch
):
    def sweep(out, *more):
        return cli("sweep", "--grid=seed=0,1,2", *toys.flags(grey, tmp_path / out), *more)

    sweep("whole")
    for out, step in (("early", 3), ("late", 9)):
        with interrupted_at(monkeypatch, step):
            assert sweep(out).status == 130
    shutil.rmtree(tmp_path / "late/seed=1")
    shutil.copytree(tmp_path / "early/seed=1", tmp_path / "late/seed=1")
    assert sweep("late", "--resume").status == 0
    for seed in range(3):
        assert_same_run(*(tmp_path / out / f"seed={seed}" for out in ("whole", "late")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "folders"),
    [(["train"], ["."]), (["sweep", "--grid=seed=0,1", "--epochs=3"], ["seed=0", "seed=1"])],
)
def test_the_default_run_killed_and_resumed_ends_on_the_same_bits(cli, tmp_path, command, folders):
    command = [*command, "--set=data.limit=640", "--set=data.val_size=100"]
    out = tmp_path / "killed"
    with toys.started(*FNROBUST, *command, "--out", out) as process:
        toys.wait_for(lambda: toys.epochs_done(out / folders[0]) >= 1)
        process.kill()
    done = toys.epochs_done(out / folders[0])
    assert cli(command[0], "--resume", "--out", out).status == 0
    assert toys.epochs_done(out / folders[0]) > done
    assert cli(*command, "--out", tmp_path / "whole").status == 0
    for folder in folders:
        assert_same_run(out / folder, tmp_path / "whole" / folder)


@pytest.mark.parametrize("keep", [1, 2])
def test_a_truncated_best_checkpoint_is_restored_or_reported(tmp_path, caplog, capsys, keep):
    """The steps ascend the loss, so the first epoch is the best."""

    def ascend(grads, *_):
        return tiny.tree.scale(grads, -1.0)

    more = {"output": runs.Output(keep_best=keep), **with_method(gradient_hook=ascend)}
    more["validation"] = runs.Validation(SOURCE, select="loss")
    assert fit(tmp_path, **more).best["epoch"] == 1
    whole = (best := tmp_path / "best.safetensors").read_bytes()
    best.write_bytes(whole[:-20])
    fit(tmp_path, resume=True, **more)
    complete = "already complete" in (tmp_path / "log.txt").read_text("utf-8")
    if keep == 2:
        assert best.read_bytes() == whole and complete
    else:
        assert "best.safetensors" in caplog.text and "damaged" in caplog.text and not complete


def test_figures_within_an_epoch_average_to_its_line_also_after_a_crash(train, monkeypatch):
    def steps(run):
        return [json.loads(line) for line in (run / "steps.jsonl").read_text().splitlines()]

    whole = train(out="whole", output__log_every=2)
    assert [row["step"] for row in steps(whole.path)] == [2, 4, 6, 8, 10, 12]
    assert "Step 4/12" in whole.out and len(rows(whole.path)) == 2
    second = np.mean([row["train_loss"] for row in steps(whole.path)[3:]])
    assert second == pytest.approx(rows(whole.path)[1]["train_loss"])
    with interrupted_at(monkeypatch, 3):
        run = train(output__log_every=2).path
    with (run / "steps.jsonl").open("a") as file:
        file.write('{"step": 4}\n{"ste')
    assert steps(train("--resume", output__log_every=2).path) == steps(whole.path)


@pytest.mark.parametrize(
    "damage", [{"rows": [{}]}, {"step": "\x1b[2J"}, {"identity": {}}, {"format_version": 5}]
)
def test_a_state_with_a_damaged_header_is_named(copy, damage):
    with safe_open(path := copy / "state.safetensors", "pt") as file:
        header = json.loads(file.metadata()["fnrobust.state"]) | damage
    path.write_bytes(save(load_file(path), {"fnrobust.state": json.dumps(header)}))
    with pytest.raises(InputError, match=r"state\.safetensors"):
        fit(copy, resume=True)
