import csv
import errno
import itertools
import signal
import threading
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file
from toys import FNROBUST, assert_same_run, interrupted_at, rows

from fnrobust import config, data, runs
from fnrobust.runs.storage.writer import RunWriter
from fnrobust.runs.training_warnings import diagnose


def test_a_run_leaves_its_files_and_one_line_for_each_epoch(trained):
    names = {"config.toml", "metrics.jsonl", "log.txt"}
    names |= {f"{name}.safetensors" for name in ("state", "last", "best")}
    assert names <= {path.name for path in trained.iterdir()}
    history = rows(trained)
    assert [row["epoch"] for row in history] == [1, 2, 3, 4]
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    for name in ("val_accuracy", "val_robust_accuracy", "ema_val_robust_accuracy", "data_wait"):
        assert 0 <= history[-1][name] <= 1
    assert history[-1]["images_per_second"] > 0 and history[-1]["eps"] == 8 / 255
    assert "Epoch 4/4" in (trained / "log.txt").read_text("utf-8")


def test_the_best_checkpoint_alone_reproduces_its_held_out_figures(trained, toy):
    checkpoint = runs.load_checkpoint(trained / "best.safetensors")
    best = max(reversed(rows(trained)), key=lambda row: row["score"])
    assert checkpoint.info["epoch"] == best["epoch"] and list(checkpoint.classes) == toys.CLASSES
    assert checkpoint.info["data"]["validated_on"] == "held-out"
    (batch,) = data.eval_batches(
        data.open_data(toy, stratified=True).val, checkpoint.preprocess, 100
    )
    for ema, name in ((False, "val_loss"), (True, "ema_val_loss")):
        loss = torch.nn.functional.cross_entropy(checkpoint.module(ema=ema)(batch.x / 255), batch.y)
        assert loss.item() == pytest.approx(best[name], abs=1e-5)


def test_the_saved_configuration_repeats_the_run(cli, trained, tmp_path):
    assert cli("train", trained / "config.toml", "--out", tmp_path / "again").status == 0
    assert_same_run(trained, tmp_path / "again")
    lines = (trained / "config.toml").read_text().splitlines()
    assert [line for line in lines if "auto" in line] == ['attack_precision = "auto"']


@pytest.mark.parametrize(
    ("step", "number"), [(3, signal.SIGINT), (6, signal.SIGTERM), (9, signal.SIGINT)]
)
def test_a_signal_saves_and_resuming_is_exact(train, cli, monkeypatch, step, number):
    settings = {"augment__pad": 2, "augment__mixup": 0.5, "model__options__drop_rate": 0.2}
    with interrupted_at(monkeypatch, step, number):
        stopped = train(**settings)
    assert stopped.status == 128 + number and f"step {step}" in stopped.err
    assert cli("train", "--resume", "--out", stopped.path).status == 0
    assert_same_run(stopped.path, train(out="whole", **settings).path)


_AXES = {
    "attack__name": ["none", "fgsm", "pgd", "apgd"],
    "objective__name": ["adversarial", "trades", "mart"],
    "perturbation__name": ["none", "rwp", "arwp", "m-rwp", "m-arwp", "sam", "awp"],
    "preconditioner__name": ["none", "kfac", "ekfac"],
    "execution__precision": ["float32", "bfloat16", "float16"],
    "execution__accumulate": [1, 2],
}


def _covering():
    """Few combinations that hold every pair of choices, greedily chosen."""

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    cases = [
        c for c in itertools.product(*_AXES.values()) if c[0] != "none" or c[1] == "adversarial"
    ]
    missing = set().union(*map(pairs, cases))
    while missing:
        yield (best := max(cases, key=lambda case: len(pairs(case) & missing)))
        missing -= pairs(best)


@pytest.mark.parametrize("case", list(_covering()), ids=lambda case: "-".join(map(str, case)))
def test_every_pair_of_methods_trains_and_resumes_exactly(train, monkeypatch, case):
    settings = dict(zip(_AXES, case, strict=True), train__epochs=1, validation__steps=1)
    settings.update({"attack__steps": 2} if case[0] == "pgd" else {})
    settings.update({"preconditioner__period": 2} if case[3] != "none" else {})
    whole = train(out="whole", **settings)
    assert whole.status == 0, whole.err
    with interrupted_at(monkeypatch, 3):
        assert train(**settings).status == 130
    early = load_file(whole.path.with_name("run") / "last.safetensors")["head.weight"].clone()
    assert_same_run(train("--resume", **settings).path, whole.path)
    assert not torch.equal(early, load_file(whole.path / "last.safetensors")["head.weight"])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"attack__name": "none", "objective__name": "trades"}, "acts only when attack.name"),
        ({"attack__name": "none", "objective__name": "mart"}, "acts only when attack.name"),
        (
            {"objective__name": "trades", "attack__targeted": "true"},
            "attack.targeted would have no",
        ),
        ({"objective__name": "trades", "attack__start": "none"}, "needs a random start"),
        ({"objective__name": "mart", "augment__mixup": 1}, "hard labels"),
        ({"objective__loss": "jsd"}, "augment.splits"),
        ({"objective__smoothing": 1}, "smoothing must be"),
        ({"perturbation__name": "m-rwp", "perturbation__parallel": "true"}, "even number"),
        ({"execution__accumulate": 3}, "equal parts"),
        ({"threat__eps": 8}, "8/255"),
        ({"validation__attack": "none", "validation__select": "robust_accuracy"}, "select"),
        ({"augment__mixup": 1, "augment__cutmix_share": 0.2}, "cutmix_share would have no"),
        ({"augment__erase": 1, "augment__erase_clean_split": "false"}, "augment.splits"),
        ({"attack__name": "fgsm", "attack__start": "none", "attack__noise": 2}, "noise would"),
        ({"optimizer__weight_decay": 0, "optimizer__decay_mask": "timm"}, "decay_mask would"),
        ({"execution__timeout": 0}, "timeout"),
        ({"train__epochs": 0}, "epochs must be"),
        ({"model__name": "resnet1"}, "Did you mean"),
        ({"model__freeze": "nothing"}, "nothing"),
        ({"model__weights": "missing.pt"}, "missing.pt"),
        ({"data__source": "missing/folder"}, "no data at"),
        ({"output__trackers": "csvv"}, "Did you mean 'csv'"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(train, settings, reason):
    result = train(**settings)
    assert result.status == 2 and reason in result.err and not result.path.exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"threat__norm": "l1", "threat__eps": 3, "threat__schedule": "sine", "threat__ramp": 1},
        {"threat__norm": "l2", "attack__name": "pgd", "attack__targeted": "true"},
        {"objective__loss": "bce", "augment__cutmix": 1, "augment__mix_off_epoch": 1},
        {
            "objective__loss": "jsd",
            "augment__splits": 2,
            "augment__policy": "augmix",
            "model__split_bn": "true",
        },
        {"optimizer__name": "lion", "optimizer__clip": 0.1, "optimizer__clip_mode": "adaptive"},
        {"schedule__shape": "plateau", "validation__initial": "true", "validation__flip": "true"},
        {"augment__min_size": 4, "augment__ramp_epochs": "0,1", "data__label_noise": 0.3},
        {"model__normalization": "data", "model__freeze": "conv1", "ema__kind": "scaled"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_options_change_the_run(train, settings):
    plain, changed = train(out="plain"), train(**settings)
    assert changed.status == 0, changed.err
    assert rows(changed.path)[-1]["train_loss"] != rows(plain.path)[-1]["train_loss"]


def test_an_existing_run_is_never_overwritten_and_a_missing_one_never_started(train, tmp_path):
    assert "nothing to resume" in train("--resume").err and not (tmp_path / "run").exists()
    first = train("--resume-if-exists")
    before = (first.path / "metrics.jsonl").read_bytes()
    assert "already holds a run" in train().err
    assert "optimizer.lr is 0.5, but was 0.003" in train("--resume", optimizer__lr=0.5).err
    assert "already complete" in train("--resume-if-exists").out
    assert (first.path / "metrics.jsonl").read_bytes() == before
    assert len(rows(train("--resume", train__epochs=3).path)) == 3
    (first.path / "state.safetensors").unlink()
    assert train("--resume-if-exists").status == 2


def test_resuming_on_other_data_is_refused(train, tmp_path):
    for seed in (0, 1):
        images, labels = toys.images(50, seed)
        np.savez(tmp_path / "data.npz", images=images, labels=labels)
        result = train("--resume-if-exists", data__source=tmp_path / "data.npz")
    assert result.status == 2 and "the training data" in result.err


def test_generated_names_get_a_suffix(cli, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    outputs = [cli("train", "--data", toy, "--epochs", 1).out for _ in range(2)]
    assert outputs[1].endswith("fnrobust evaluate runs/now-small-cnn-1\n")


def test_two_processes_cannot_write_one_run(train, toy, tmp_path):
    results = []
    experiment = config.build(config.load(None, {"data.source": str(toy), "train.epochs": 1}))
    hook = {
        "after_epoch": lambda *_: results.append(
            train("--resume-if-exists", train__batch_size=64, execution__device="none")
        )
    }
    runs.fit(runs.Experiment(**{**vars(experiment), **hook}), tmp_path / "run", progress=False)
    assert results[0].status == 2 and "Another process" in results[0].err


def test_a_non_finite_loss_fails_and_keeps_the_last_good_state(train):
    result = train(optimizer__name="sgd", optimizer__lr=1e30)
    assert result.status == 1 and "non-finite" in result.err
    for name in ("state", "last"):
        assert all(
            t.isfinite().all() for t in load_file(result.path / f"{name}.safetensors").values()
        )


@pytest.mark.parametrize("name", ["state", "last", "best"])
def test_a_full_disk_leaves_the_files_whole_and_the_run_resumes(train, monkeypatch, name):
    write, calls = Path.write_bytes, []

    def limited(path, content):
        calls.extend([None] * (name in path.name))
        if len(calls) == 2:
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", limited)
        result = train(validation__select="loss")
    assert result.status == 1 and "No space left" in result.err
    assert runs.load_checkpoint(result.path / "last.safetensors").module()
    train("--resume", validation__select="loss")
    assert_same_run(result.path, train(out="whole", validation__select="loss").path)


def test_a_folder_that_cannot_be_made_is_named(train, tmp_path):
    (tmp_path / "file").touch()
    result = train(out="file/run")
    assert result.status == 2 and "Cannot write to" in result.err


def test_running_out_of_memory_is_named(train, tmp_path):
    code = "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n"
    code += "        self.training and torch.empty(2**60, dtype=torch.uint8)\n"
    code += "        return super().forward(x.flatten(1))\ndef make(): return Net(192, 3)\n"
    (tmp_path / "net.py").write_text(code)
    result = train(model__name=f"{tmp_path}/net.py:make")
    assert result.status == 1 and "Out of memory" in result.err


def test_the_best_few_snapshots_traces_and_csv_are_kept(train):
    output = {"output__keep_best": 2, "output__snapshot_every": 2, "output__trackers": "csv"}
    run = train(
        out="é p", train__epochs=4, validation__select="loss", validation__trace="true", **output
    ).path
    history = rows(run)
    best = sorted(history, key=lambda row: min(row["val_loss"], row["ema_val_loss"]))[:2]
    expected = {f"best-{row['epoch']:04}" for row in best} | {"epoch-0002", "epoch-0004"}
    assert {path.stem for path in (run / "checkpoints").iterdir()} == expected
    trace = history[-1]["val_trace"]
    assert len(trace) == 7 and trace[-1]["loss"] > trace[0]["loss"]
    with (run / "metrics.csv").open() as file:
        assert [float(r["train_loss"]) for r in csv.DictReader(file)] == [
            r["train_loss"] for r in history
        ]


def test_with_validation_off_the_last_weights_are_saved(train):
    run = train(validation__every=0).path
    assert rows(run)[-1]["val_accuracy"] is None
    assert runs.load_checkpoint(run / "best.safetensors").info["epoch"] == 2


def test_a_checkpoint_continues_with_a_fresh_optimiser_and_its_normalisation(train):
    first = train(out="first", model__normalization="half").path / "last.safetensors"
    second = train("--weights", first, optimizer__lr=0).path
    before, after = runs.load_checkpoint(first), runs.load_checkpoint(second / "last.safetensors")
    source = before.ema_weights if before.uses_ema() else before.weights
    assert after.spec.mean == (0.5,) * 3
    assert torch.equal(after.weights["model.head.weight"], source["model.head.weight"])


def test_a_tracker_that_fails_does_not_end_training(train, monkeypatch):
    monkeypatch.setitem(runs._trackers.TRACKERS, "csv", lambda *_: 1 / 0)
    result = train(output__trackers="csv")
    assert result.status == 0 and result.err.count("csv tracker failed") == 1
    assert "csv tracker failed" in (result.path / "log.txt").read_text("utf-8")


@pytest.mark.slow
def test_tensorboard_and_wandb_get_every_epoch_once(train, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"output__trackers": "tensorboard,wandb", "train__epochs": 3}
    with interrupted_at(monkeypatch, 8):
        train(**settings)
    result = train("--resume", **settings)
    assert result.status == 0 and "failed" not in result.err
    events = EventAccumulator(str(result.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [e.value for e in events] == pytest.approx([r["train_loss"] for r in rows(result.path)])
    assert '"epoch": 3' in (result.path / "wandb.json").read_text()


@pytest.mark.parametrize(
    ("figures", "kinds"),
    [
        ([(0.4, 0.35, 0.2), (0.5, 0.4, 0.2)], []),
        ([(0.5, 0.4, 0.2), (0.95, 0.01, 0.2)], ["catastrophic"]),
        ([(0.5, 0.53, 0.2), (0.8, 0.45, 0.2)], ["overfitting"]),
        ([(0.1, 0.1, 1.0)], ["collapse"]),
    ],
)
def test_failures_of_training_are_diagnosed(figures, kinds):
    names = ("train_robust_accuracy", "val_robust_accuracy", "val_commonest_share")
    history = [dict(zip(names, f, strict=True), epoch=i) for i, f in enumerate(figures, 1)]
    assert list(diagnose(history, 1000)) == kinds
    assert "overfitting" not in diagnose(history, 20)  # So few images prove nothing.


def test_a_collapsed_model_is_warned_of_once(train):
    result = train(threat__eps=0.9, optimizer__lr=1.0, train__epochs=3)
    assert result.err.count("collapsed to a single class") == 1


@pytest.mark.slow
def test_a_run_that_is_killed_resumes_to_the_same_bits(train, toy, tmp_path):
    settings = {"train__epochs": 12, "output__save_minutes": 0}
    command = [
        *FNROBUST,
        "train",
        *toys.flags(toy, tmp_path / "run", **settings),
        "--resume-if-exists",
    ]
    for epochs in (2, 5):
        with toys.started(*command) as process:
            toys.wait_for(lambda epochs=epochs: toys.epochs_done(tmp_path / "run") >= epochs)
            process.kill()
    assert toys.epochs_done(tmp_path / "run") < 12
    toys.run(*command)
    assert_same_run(tmp_path / "run", train(out="whole", **settings).path)


@pytest.mark.slow
def test_the_bare_command_trains_a_robust_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("train").status == 0
    (run,) = Path("runs").iterdir()
    assert rows(run)[-1]["val_accuracy"] >= 0.77 and rows(run)[-1]["val_robust_accuracy"] >= 0.62


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "mixed", "float16"])
def test_a_captured_run_on_a_gpu_resumes_exactly(train, monkeypatch, precision):
    settings = {"execution__device": "cuda", "execution__cuda_graph": "true", "augment__pad": 1}
    settings.update(execution__precision=precision, execution__deterministic="true")
    settings.update(attack__name="fgsm", validation__steps=1)
    with interrupted_at(monkeypatch, 8):
        assert train(**settings).status == 130
    assert_same_run(train("--resume", **settings).path, train(out="whole", **settings).path)


@pytest.mark.parametrize(
    ("last", "flags", "reason"),
    [
        ("nn.BatchNorm1d(3)", ["--batch-size=1"], "1 image at a time"),
        ("Auxiliary()", [], "logits alone"),
        ("nn.Identity()).half(", [], "float16"),
        ("nn.LazyLinear(3)", [], "lazy"),
    ],
)
def test_a_factory_that_cannot_train_is_refused(cli, toy, tmp_path, last, flags, reason):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nclass Auxiliary(nn.Module):\n"
        "    def forward(self, x): return (x, x) if self.training else x\n"
        f"def make(): return nn.Sequential(nn.Flatten(), nn.Linear(192, 3), {last})"
    )
    out, model = tmp_path / "run", f"{tmp_path}/net.py:make"
    result = cli("train", "--data", toy, "--model", model, "--out", out, *flags)
    assert result.status == 2 and reason in result.err and not out.exists()


def test_resuming_with_the_file_alone_loses_nothing_that_a_flag_set(cli, toy, tmp_path):
    (tmp_path / "c.toml").write_text(f"[data]\nsource = '{toy}'\n[train]\nepochs = 3")
    command = ["train", tmp_path / "c.toml", "--out", tmp_path / "run"]
    assert cli(*command, "--epochs=2", "--set=output.keep_best=2").status == 0
    refused = cli(*command, "--resume")
    assert refused.status == 2 and "epochs is 3, but was 2" in refused.err
    assert "keep_best is 1" in refused.err and len([*tmp_path.glob("run/checkpoints/*")]) == 2
    assert cli(*command, "--resume", "--epochs=3", "--set=output.keep_best=2").status == 0


def test_a_run_deletes_no_checkpoint_that_it_did_not_write(train, tmp_path):
    (folder := tmp_path / "run/checkpoints").mkdir(parents=True)
    (folder / "best-0001.safetensors").write_text("mine")
    assert "best-0001" in train().err
    kept = (folder / "best-0001.safetensors").rename(folder / "best-of-paper.safetensors")
    assert train().status == 0 and kept.read_text() == "mine"


@pytest.mark.parametrize(("key", "name"), [("val", "validation data"), ("second", "second source")])
def test_other_sources_may_move_but_not_change(train, tmp_path, key, name):
    for file, seed in (("a", 5), ("moved", 5), ("other", 6)):
        images, labels = toys.images(24, seed)
        np.savez(tmp_path / f"{file}.npz", images=images, labels=labels, classes=toys.CLASSES)
    assert train(**{f"data__{key}": tmp_path / "a.npz"}).status == 0
    assert train("--resume", **{f"data__{key}": tmp_path / "moved.npz"}).status == 0
    assert name in train("--resume", **{f"data__{key}": tmp_path / "other.npz"}).err


def test_no_writer_stays_beside_the_steps_once_a_save_is_done(train, monkeypatch):
    write, poll, writers, alive = RunWriter._write, RunWriter.poll, set(), []

    def noted(self, *arguments, **keywords):
        writers.add(threading.current_thread())
        write(self, *arguments, **keywords)

    def polled_after_the_save(self):
        futures.wait(self._background._tasks)
        poll(self)
        alive.extend(thread.is_alive() for thread in writers)

    monkeypatch.setattr(RunWriter, "_write", noted)
    monkeypatch.setattr(RunWriter, "poll", polled_after_the_save)
    assert train().status == 0
    assert alive and not any(alive)
