import json

import pytest
import tiny
import torch
import toys
from safetensors.torch import load_file
from toys import assert_same_run, interrupted_at, rows

from fnrobust import InputError, attacks, data, optim, runs, training
from fnrobust.parallel import World

SOURCE = data.arrays(*toys.images(48), classes=list("abcde"))


def method(lr, eps):
    objective = training.adversarial(attacks.pgd(attacks.l2(eps), steps=1))
    return training.Method(
        objective, optim.sgd(lr, momentum=0.9), optim.arwp(0.01), ema=optim.ema(0.5)
    )


def experiment(seed=0, lr=0.05, eps=0.2, **more):
    usual = {
        "module": tiny.module(seed),
        "method": method,
        "loader": data.Loader(SOURCE, 16, augment=data.Augment(flip=0.5), seed=seed),
        "epochs": 2,
        "settings": {"lr": lambda step: lr / (1 + step), "eps": eps},
        "validation": runs.Validation(SOURCE, attacks.fgsm(attacks.l2(eps))),
        "seed": seed,
    }
    return runs.Experiment(**usual | more)


def fit(out, resume=False, **settings):
    return runs.fit(experiment(**settings), out, resume=resume, world=World(), progress=False)


def sweep(grid, out, world=None, **options):
    return runs.sweep(
        lambda point: experiment(**point), grid, out, world=world or World(), **options
    )


def test_the_loop_leaves_the_module_alone_and_its_checkpoint_loads_into_one(tmp_path):
    module, generator = tiny.module(), torch.get_rng_state()
    run = fit(tmp_path, module=module)
    tiny.assert_close(dict(module.state_dict()), dict(tiny.module().state_dict()), 0)
    assert all(p.requires_grad for p in module.parameters())
    assert torch.equal(generator, torch.get_rng_state())
    loaded = runs.load_checkpoint(tmp_path / "last.safetensors").module(model=module, ema=False)
    assert torch.equal(loaded[0].weight, run.state.params["0.weight"]) and run.state.step == 6


def test_hooks_and_schedules_count_from_zero_also_after_resuming(tmp_path, monkeypatch):
    seen = {"steps": [], "epochs": []}

    def rate(step, scores):
        seen["steps"].append((step, len(scores)))
        return 0.1

    def before(state, epoch):
        seen["epochs"].append((epoch, int(state.step)))
        return state

    hooks = {"before_epoch": before, "after_epoch": lambda state, row: {"twice": 2 * row["epoch"]}}
    hooks["settings"] = {"lr": rate, "eps": 0.1}
    with interrupted_at(monkeypatch, 4), pytest.raises(runs.Interrupted):
        fit(tmp_path, **hooks)
    run = fit(tmp_path, resume=True, **hooks)
    assert seen["epochs"] == [(0, 0), (1, 3)] and [row["twice"] for row in run.history] == [2, 4]
    assert {(3, 1), (5, 1), (2, 0)} <= set(seen["steps"]) and max(seen["steps"])[0] == 5


def test_a_metric_of_ones_own_can_choose_the_best(tmp_path):
    def doubt(model, batch):
        return {"doubt": -model(batch.x).softmax(1).amax(1)}

    run = fit(
        tmp_path, validation=runs.Validation(SOURCE, metrics=doubt, select="doubt", batch_size=7)
    )
    assert run.best["score"] == max(
        r[k] for r in run.history for k in ("val_doubt", "ema_val_doubt")
    )
    assert run.best["val_robust_accuracy"] is None


def test_the_loaders_augmentation_is_applied(tmp_path):
    plain = fit(tmp_path / "plain", loader=data.Loader(SOURCE, 16))
    assert plain.history[0]["train_loss"] != fit(tmp_path / "flipped").history[0]["train_loss"]


def test_a_pair_of_batches_makes_two_passes(tmp_path):
    seen = []

    def watch(batch, key):
        seen.append(batch.x)
        return batch

    mixed = training.Method(training.standard(), optim.sgd(0.1), optim.mixed_rwp(), augment=watch)
    run = fit(tmp_path, method=mixed, settings={}, epochs=1, loader=data.Loader(SOURCE, 16))
    assert torch.cat(seen).unique(dim=0, return_counts=True)[1].tolist() == [2] * 48
    assert {"train_loss", "train_perturbed_loss"} <= run.history[0].keys()


def test_each_member_of_a_stack_matches_the_run_made_alone(tmp_path, capsys):
    done = sweep({"eps": [0.1, 0.4], "lr": [0.05], "seed": [0, 1]}, tmp_path / "sweep")
    assert capsys.readouterr().out.count("Training together") == 1
    for eps, seed in [(0.1, 0), (0.4, 1)]:
        fit(tmp_path / f"{seed}", eps=eps, seed=seed)
        assert_same_run(
            tmp_path / "sweep" / f"eps={eps},lr=0.05,seed={seed}", tmp_path / f"{seed}", 1e-4
        )
    table = json.loads((tmp_path / "sweep" / "summary.json").read_text())["rows"]
    scores = [run.best["score"] for name, run in done.items() if "eps=0.4" in name]
    assert table[1]["robust_accuracy"]["mean"] == pytest.approx(sum(scores) / 2)
    assert table[1]["robust_accuracy"]["half_width"] == pytest.approx(
        12.706 * abs(scores[0] - scores[1]) / 2, rel=1e-3
    )
    assert (tmp_path / "sweep" / "summary.svg").read_text().startswith("<svg")


def test_a_member_that_diverges_does_not_harm_the_others(tmp_path):
    done = sweep({"lr": [0.05, 1e38, 2e38, 0.02]}, tmp_path / "sweep", progress=False)
    assert [bool(run.failure) for run in done.values()] == [False, True, True, False]
    fit(tmp_path / "alone", lr=0.02)
    assert_same_run(tmp_path / "sweep" / "lr=0.02", tmp_path / "alone", 1e-4)


def test_a_sweep_resumes_and_is_never_overwritten(tmp_path, monkeypatch):
    grid = {"seed": [0, 1, 2, 3]}
    with pytest.raises(InputError, match="nothing to resume"):
        sweep(grid, tmp_path / "a", resume=True)
    with interrupted_at(monkeypatch, 10), pytest.raises(runs.Interrupted):
        sweep(grid, tmp_path / "a", max_stack=2)
    with pytest.raises(InputError, match="already holds a sweep"):
        sweep(grid, tmp_path / "a")
    sweep(grid, tmp_path / "a", resume=True)
    sweep(grid, tmp_path / "b", max_stack=2)
    for seed in grid["seed"]:
        assert_same_run(*(tmp_path / name / f"seed={seed}" for name in "ab"))


@pytest.mark.slow
def test_members_that_cannot_share_a_graph_or_memory_are_kept_apart(
    cli, toy, tmp_path, monkeypatch
):
    def stacks(out, *grid):
        result = cli(
            "sweep",
            *toys.flags(toy, tmp_path / out, train__epochs=1),
            *[f"--grid={g}" for g in grid],
        )
        assert result.status == 0, result.err
        return [
            line.count(", ") + 1 for line in result.out.splitlines() if line.startswith("Training")
        ]

    assert stacks("a", "attack=fgsm,apgd", "eps=4/255,8/255", "optimizer.weight_decay=0.1,0.2") == [
        4,
        4,
    ]
    member = tmp_path / "a" / "attack=fgsm,eps=4_255,optimizer.weight_decay=0.2"
    assert (rows(member)[0]["eps"], rows(member)[0]["weight_decay"]) == (4 / 255, 0.2)
    assert cli("train", "--resume", "--out", member, "--epochs", 2).status == 0
    monkeypatch.setattr("fnrobust.runs.sweeps.stacks.available_bytes", lambda *_: 1)
    assert stacks("b", "seed=0,1") == [1, 1]


@pytest.mark.cuda
def test_a_stack_on_a_gpu_matches_the_cpu(tmp_path):
    sweep({"seed": [0, 1]}, tmp_path / "gpu", World(device=torch.device("cuda", 0)))
    alone = fit(tmp_path / "cpu", seed=1).state.params["5.weight"]
    stacked = load_file(tmp_path / "gpu" / "seed=1" / "last.safetensors")["5.weight"]
    torch.testing.assert_close(stacked, alone, rtol=0, atol=5e-3)
