"""A user's own validation and saving, through public names alone."""

import json

import pytest
import tiny
import torch
import toys
from toys import interrupted_at, rows

from fnrobust import InputError, RunError, attacks, data, optim, runs, training
from fnrobust.parallel import World

PIXELS, LABELS = toys.images(48)
SOURCE = data.arrays(PIXELS, LABELS, classes=list("abcde"))
X, Y = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS)
METHOD = training.Method(training.standard(), optim.sgd(0.05), ema=optim.ema(0.5))


def experiment(**changes):
    usual = {"module": tiny.module(), "method": METHOD, "loader": data.Loader(SOURCE, 16)}
    return runs.Experiment(**usual | {"epochs": 3} | changes)


def fit(out, resume=False, save=None, **changes):
    how = {"resume": resume, "save": save, "world": World(), "progress": False}
    return runs.fit(experiment(**changes), out, **how)


def median_loss(model, batches):
    """A figure that is no mean over the examples, so `metrics` could not give it."""
    losses = torch.cat([attacks.cross_entropy(model(batch.x), batch.y) for batch in batches])
    return {"median": losses.median(), "count": len(losses)}


def test_ones_own_validation_gives_the_figures_and_chooses_the_best(tmp_path):
    validation = runs.Validation(SOURCE, validate=median_loss, select="median", batch_size=20)
    run = fit(tmp_path, validation=validation)
    last = rows(tmp_path)[-1]
    for ema, prefix in ((False, "val_"), (True, "ema_val_")):
        losses = attacks.cross_entropy(run.module("last", ema=ema)(X), Y)
        assert last[f"{prefix}median"] == pytest.approx(losses.median().item(), abs=1e-5)
    assert last["val_count"] == 48 and last["val_accuracy"] is None and "val_loss" not in last
    highest = max(row[name] for row in run.history for name in ("val_median", "ema_val_median"))
    assert run.best["score"] == highest and run.best["epoch"] < 3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"validate": median_loss}, "figure to select by 'accuracy'"),
        ({"validate": lambda model, batches: 0.5}, "one number for each name"),
        ({"validate": lambda model, batches: {"accuracy": Y}}, "one number for each name"),
        ({"validate": median_loss, "attack": attacks.fgsm(attacks.linf(0.1))}, "no effect"),
    ],
)
def test_a_validation_that_cannot_work_is_refused_before_training(tmp_path, options, reason):
    with pytest.raises(InputError, match=reason):
        fit(tmp_path / "run", validation=runs.Validation(SOURCE, **options))
    assert not (tmp_path / "run").exists()


def keep_each_epoch(folder, checkpoint, is_best):
    epoch = checkpoint.info["epoch"]
    torch.save({"weights": checkpoint.weights, "is_best": is_best}, folder / f"mine-{epoch}.pt")


def test_ones_own_saving_gets_every_epoch_and_nothing_between(tmp_path, monkeypatch):
    validation = runs.Validation(SOURCE, validate=median_loss, select="median")
    how = {"save": keep_each_epoch, "validation": validation}
    with interrupted_at(monkeypatch, 5), pytest.raises(runs.Interrupted):
        fit(tmp_path / "a", **how)
    fit(tmp_path / "a", resume=True, **how)
    whole = fit(tmp_path / "b", validation=validation, output=runs.Output(snapshot_every=1))
    assert len(list(tmp_path.glob("a/mine-*.pt"))) == 3
    scores = [row["score"] for row in whole.history]
    for epoch in (1, 2, 3):
        mine = torch.load(tmp_path / f"a/mine-{epoch}.pt", weights_only=True)
        expected = runs.load_checkpoint(tmp_path / f"b/checkpoints/epoch-{epoch:04}.safetensors")
        tiny.assert_close(mine["weights"], expected.weights, 0)
        assert mine["is_best"] == (scores[epoch - 1] == max(scores[:epoch]))


def test_a_saving_that_fails_ends_the_run_and_is_repeated_on_resuming(tmp_path):
    with pytest.raises(RunError, match=r"ZeroDivisionError.*resume=True"):
        fit(tmp_path, epochs=1, save=lambda *_: 1 / 0)
    fit(tmp_path, epochs=1, resume=True, save=keep_each_epoch)
    assert (tmp_path / "mine-1.pt").exists()


def test_a_sweep_saves_each_member_in_ones_own_way(tmp_path):
    def make(point):
        return experiment(epochs=1, **point)

    runs.sweep(make, {"seed": [0, 1]}, tmp_path, world=World(), save=keep_each_epoch)
    assert {path.parent.name for path in tmp_path.glob("*/mine-1.pt")} == {"seed=0", "seed=1"}


def test_top_5_accuracy_is_logged_for_training_and_for_validation(tmp_path):
    source = data.arrays(PIXELS, LABELS, classes=list("abcdefghij"))
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))
    fit(
        tmp_path,
        module=module,
        method=training.Method(training.standard(), optim.sgd(0.0)),
        loader=data.Loader(source, 16),
        validation=runs.Validation(source),
        epochs=1,
    )
    expected = (module(X).topk(5).indices == Y[:, None]).any(1).float().mean().item()
    row = json.loads((tmp_path / "metrics.jsonl").read_text("utf-8"))
    assert row["train_accuracy"] < expected < 1
    assert row["train_top5_accuracy"] == pytest.approx(expected)
    assert row["val_top5_accuracy"] == pytest.approx(expected)
