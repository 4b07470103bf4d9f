"""FARE, and what becomes of frozen parameters."""

import copy
import hashlib
import shutil
import struct
from pathlib import Path

import pytest
import torch
import toys
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import fnrobust
from fnrobust import attacks, models, optim, random, runs, training, tree
from fnrobust.models.weights.references import Frozen, digest


def encoder_and_head():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 6)]
    module = nn.Sequential(*layers, nn.Linear(6, 3)).double()
    models.freeze(module, ["classifier"])
    return module


def batch(count=4):
    x = random.uniform(random.key(1), (count, 3, 8, 8)).double()
    return training.Batch(x, torch.zeros(count, dtype=torch.long))


def test_two_steps_are_those_of_plain_pytorch():
    def attack(score, x, key):
        z = x + 0.01 * (x - 0.5).sign()
        return x + 0.03 * tree.value_and_grad(lambda at: (score(at), None), z)[2].sign()

    module, (x, *_) = encoder_and_head().eval(), batch()
    method = training.Method(training.fare(attack), optim.sgd(0.5))
    trainer = training.make_trainer(models.functional(module), method)
    state, original = trainer.init(random.key(0)), copy.deepcopy(module[:-1]).requires_grad_(False)
    sgd = torch.optim.SGD(module[:-1].parameters(), 0.5)
    for _ in range(2):
        state, metrics = trainer.step(state, batch())
        z = (x + 0.01 * (x - 0.5).sign()).requires_grad_()
        (grad,) = torch.autograd.grad((module[:-1](z) - original(x)).square().sum(), z)
        loss = (module[:-1](x + 0.03 * grad.sign()) - original(x)).square().sum(1).mean()
        sgd.zero_grad()
        loss.backward()
        sgd.step()
        torch.testing.assert_close(metrics["loss"], loss.detach())
    torch.testing.assert_close({**state.params, **state.buffers}, dict(module.state_dict()))


@pytest.mark.parametrize(
    "how",
    [
        {},
        pytest.param({"compile": True, "backend": "aot_eager"}, marks=pytest.mark.slow),
        pytest.param({"cuda_graph": True}, marks=pytest.mark.cuda),
        pytest.param({"ema_on_cpu": True}, marks=pytest.mark.cuda),
    ],
)
def test_a_frozen_tensor_is_held_once_and_the_rest_is_averaged(how):
    device = "cuda" if how.keys() & {"cuda_graph", "ema_on_cpu"} else "cpu"
    module, objective = encoder_and_head(), training.fare(attacks.pgd(attacks.linf(0.1), steps=1))
    method = training.Method(objective, optim.adamw(0.01), ema=optim.ema(0.5))
    model, execution = models.functional(module), training.Execution(**how)
    trainer = training.make_trainer(model, method, execution, donate=True)
    state = trainer.init(random.key(0, device))
    state, metrics = trainer.step(state, tree.map(lambda t: t.to(device), batch()))
    assert metrics["unmoved"] == 0 and metrics["loss"] > 0
    copies = [state.objective.teacher] + [state.ema] * ("ema_on_cpu" not in how)
    assert all(buffers["5.weight"] is state.buffers["5.weight"] for _, buffers in copies)
    assert torch.equal(state.ema[1]["5.weight"].cpu(), module[5].weight)
    halfway = (state.params["4.weight"].cpu() + module[4].weight) / 2
    torch.testing.assert_close(state.ema[0]["4.weight"].cpu(), halfway)
    assert not torch.equal(halfway, module[4].weight)


def test_a_flat_folder_trains_resumes_and_keeps_the_head(train, trained, tmp_path, monkeypatch):
    (folder := tmp_path / "flat").mkdir()
    for i, pixels in enumerate(toys.images(32)[0]):
        Image.fromarray(pixels).save(folder / f"{i}.PNG")
    start = runs.load_checkpoint(trained / "best.safetensors")
    settings = {"objective__name": "fare", "data__source": folder, "optimizer__lr": 1e-3}
    assert "already trained" in train(**settings).err
    settings["model__weights"] = trained / "best.safetensors"
    assert "no effect" in train(**settings, validation__steps=3).err
    whole = train(**settings)
    assert "32 images, with no labels" in whole.out
    with toys.interrupted_at(monkeypatch, 3):
        train(**settings, out="parted")
    toys.assert_same_run(whole.path, train("--resume", **settings, out="parted").path)
    end = runs.load_checkpoint(whole.path / "best.safetensors")
    before, after = (list(each.module().parameters()) for each in (start, end))
    assert torch.equal(before[-2], after[-2]) and not torch.equal(before[0], after[0])
    assert end.classes == start.classes and end.ema_weights.keys() == end.weights.keys()
    stored = load_file(whole.path / "best.safetensors")
    assert len(stored) == 2 * len(end.weights) - 2  # The head is there once.


def test_a_teacher_with_the_same_names_keeps_its_own_frozen_tensors():
    tensors = {"buffers/w": torch.ones(2), "ema/1/w": torch.ones(2), "teacher/w": torch.zeros(2)}
    kept, references = Frozen({"w"}).abridged(tensors)
    assert list(kept) == ["buffers/w", "teacher/w"]
    torch.testing.assert_close(references.completed(kept, "file"), tensors)
    with pytest.raises(fnrobust.InputError, match="damaged"):
        references.completed({}, "file")


def test_stored_references_keep_their_meaning(cli, tmp_path):
    """The fixture is a checkpoint of version 2 and a state of version 3, with a frozen stem."""
    stored = b"torch.float32(1, 2)" + struct.pack("<2f", 1, -2)
    assert digest(torch.tensor([[1.0, -2.0]])) == hashlib.sha256(stored).hexdigest()[:32]
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "v3" / "run", tmp_path / "run")
    before = runs.load_checkpoint(run / "last.safetensors")
    assert "ema/conv1.weight" not in load_file(run / "last.safetensors")
    assert "Resuming" in cli("train", "--resume", "--out", run, "--epochs=2").out
    after = runs.load_checkpoint(run / "last.safetensors")
    assert torch.equal(after.ema_weights["conv1.weight"], before.weights["conv1.weight"])
    assert not torch.equal(after.weights["conv2.weight"], before.weights["conv2.weight"])
