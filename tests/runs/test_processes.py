import json
import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import toys
from toys import FNROBUST, assert_same_run, interrupted_at

pytestmark = pytest.mark.slow

# The sign of a gradient, Adam's division by one and the jump in ReLU's would magnify rounding,
# which depends on the processor.
SMOOTH = {
    "threat__norm": "l2",
    "optimizer__name": "sgd",
    "optimizer__lr": 0.02,
    "model__options__act_layer": "silu",
}
SYNCED = {**SMOOTH, "execution__batch_norm": "sync", "validation__select": "loss"}


def descendants(pid):
    children = [
        int(c) for f in Path(f"/proc/{pid}/task").glob("*/children") for c in f.read_text().split()
    ]
    return [each for child in children for each in (child, *descendants(child))]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    "more",
    [
        {
            "augment__pad": 1,
            "augment__mixup": 1,
            "model__options__drop_rate": 0.2,
            "perturbation__name": "arwp",
        },
        {"preconditioner__name": "kfac", "objective__name": "trades"},
        {"execution__compile": "true", "attack__name": "fgsm"},
    ],
    ids=["augmented", "kfac", "compiled"],
)
def test_two_processes_match_one(train, toy, tmp_path, more):
    toys.run(
        *FNROBUST, "train", "--devices=2", *toys.flags(toy, tmp_path / "two", **SYNCED, **more)
    )
    alone = train(**SYNCED | more | {"execution__compile": "false"}).path
    assert_same_run(tmp_path / "two", alone, 2e-3)
    for name in ("val_loss", "val_accuracy"):
        assert toys.rows(tmp_path / "two")[-1][name] == pytest.approx(
            toys.rows(alone)[-1][name], abs=2e-3
        )


def test_float16_and_the_parallel_mixture_train_on_two_processes(toy, tmp_path):
    settings = {"execution__precision": "float16", "execution__batch_norm": "broadcast"}
    settings.update(perturbation__name="m-arwp", perturbation__parallel="true", train__epochs=3)
    toys.run(*FNROBUST, "train", "--devices=2", *toys.flags(toy, tmp_path, **settings))
    first, _, last = toys.rows(tmp_path)
    assert last["train_loss"] < first["train_loss"] and "train_perturbed_loss" in last


def test_a_run_saved_on_one_process_resumes_on_two(train, tmp_path, monkeypatch):
    with interrupted_at(monkeypatch, 4):
        train(**SYNCED)
    toys.run(*FNROBUST, "train", "--devices=2", "--resume", "--out", tmp_path / "run")
    assert_same_run(tmp_path / "run", train(out="whole", **SYNCED).path, 2e-3)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_when_a_rank_fails_all_stop_and_the_run_resumes(cli, toy, tmp_path, fault):
    flags = toys.flags(toy, tmp_path, train__epochs=10000, execution__timeout=20)
    with toys.started(*FNROBUST, "train", "--devices=2", *flags) as process:
        toys.wait_for(lambda: toys.epochs_done(tmp_path))
        family = descendants(process.pid)
        os.kill(max(family), fault)
        output = process.communicate(timeout=90)[0]
    assert process.returncode == (143 if fault == signal.SIGTERM else 1), output
    assert "Traceback" not in output and "stopped" in output.lower()
    toys.wait_for(lambda: not any(map(is_running, family)), 10)
    epochs = toys.epochs_done(tmp_path) + 2
    assert cli("train", "--resume", "--out", tmp_path, "--epochs", epochs).status == 0


def test_torchrun_restarts_a_killed_node_and_ends_on_the_same_bits(toy, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"train__epochs": 25, "execution__timeout": 60}

    def node(host):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
        launcher += [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            "--local-addr=127.0.0.1",
        ]
        launcher += [
            f"--rdzv-conf=is_host={host}",
            "-m",
            "fnrobust.cli",
            "train",
            "--resume-if-exists",
        ]
        return toys.started(
            *launcher, *toys.flags(toy, tmp_path / "run", **settings), GLOO_SOCKET_IFNAME="lo"
        )

    with node(1) as first, node(0) as second:
        toys.wait_for(lambda: toys.epochs_done(tmp_path / "run") >= 2)
        os.kill(descendants(second.pid)[0], signal.SIGKILL)
        output = first.communicate(timeout=240)[0] + second.communicate(timeout=60)[0]
    assert (first.returncode, second.returncode) == (0, 0) and "Resuming" in output, output
    toys.run(*FNROBUST, "train", "--devices=2", *toys.flags(toy, tmp_path / "whole", **settings))
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("count", [11, 101])
def test_verdicts_do_not_depend_on_the_number_of_processes(trained, tmp_path, count):
    images, labels = toys.images(count, 5)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    reports = []
    for devices in (1, 2, 3):
        flags = [f"--data={tmp_path}/data.npz", "--eps=0.09", "--suite=fast", "--device=cpu"]
        toys.run(
            *FNROBUST,
            "evaluate",
            trained,
            *flags,
            "--devices",
            devices,
            "--json",
            tmp_path / "r.json",
        )
        reports.append(json.loads((tmp_path / "r.json").read_text("utf-8")))
    assert (
        reports[0]["n"] == count and 0 < reports[0]["robust_correct"] < reports[0]["clean_correct"]
    )
    assert reports[0]["examples"] == reports[1]["examples"] == reports[2]["examples"]


def test_a_sweep_spreads_over_processes(train, toy, tmp_path):
    flags = toys.flags(toy, tmp_path / "sweep", **SMOOTH)
    toys.run(*FNROBUST, "sweep", "--devices=2", "--grid=seed=0,1,2", *flags)
    for seed in range(3):
        assert_same_run(
            tmp_path / "sweep" / f"seed={seed}",
            train("--seed", seed, out=f"{seed}", **SMOOTH).path,
            2e-3,
        )
