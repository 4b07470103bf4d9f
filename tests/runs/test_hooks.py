"""A run resumes only with the parts that it began with, hooks included."""

import random
import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import tiny
import torch
import toys

from fnrobust import InputError, attacks, data, optim, runs, training, tree
from fnrobust.parallel import World

SOURCE = data.arrays(*toys.images(16), classes=list("abcde"))
LIMIT = 1


def fit(out, epochs=1, augmentation=None, **parts):
    usual = {"objective": training.standard(), "optimizer": optim.sgd(0.1)}
    experiment = runs.Experiment(
        module=tiny.module(),
        method=training.Method(**usual | parts),
        loader=data.Loader(SOURCE, 16, augment=augmentation),
        epochs=epochs,
    )
    return runs.fit(experiment, out, resume="if-exists", world=World(), progress=False)


def hook(function):
    return {"gradient_hook": function}


def scaled(factor):
    return lambda grads, *_: tree.scale(grads, factor)


def scaled_by(factor, grads, *_):
    return tree.scale(grads, factor)


def configured(settings):
    return lambda grads, *_: tree.scale(grads, settings.factor)


def applying(function):
    return lambda grads, *_: tree.map(function, grads)


def looked_up(table):
    return lambda grads, *_: {name: g * table.get(name, 1) for name, g in grads.items()}


class Counting:
    """It has a setting, and two kinds of state."""

    def __init__(self, factor):
        self.factor, self.calls, self.losses = factor, 0, []

    def __call__(self, grads, state, batch, metrics):
        self.calls += 1
        self.losses.append(float(metrics["loss"]))
        return self.scaled(grads)

    def scaled(self, grads, *_):
        return tree.scale(grads, self.factor)


def pgi(**options):
    return {"objective": training.fgsm_pgi(attacks.linf(0.1), **options)}


PAIRS = {
    "operator": lambda: (
        hook(lambda grads, *_: {k: g + g for k, g in grads.items()}),
        hook(lambda grads, *_: {k: g - g for k, g in grads.items()}),
    ),
    "method": lambda: (hook(applying(lambda g: g.sign())), hook(applying(lambda g: g.tanh()))),
    "builtin": lambda: (hook(applying(torch.sign)), hook(applying(torch.tanh))),
    "integer": lambda: (hook(scaled(2)), hook(scaled(3))),
    "tensor": lambda: (hook(scaled(torch.tensor(2.0))), hook(scaled(torch.tensor(-2.0)))),
    "partial": lambda: (hook(partial(scaled_by, 2)), hook(partial(scaled_by, 3))),
    "object": lambda: (hook(Counting(2)), hook(Counting(3))),
    "bound": lambda: (hook(Counting(2).scaled), hook(Counting(3).scaled)),
    "table": lambda: (hook(looked_up({"0.weight": 0})), hook(looked_up({"5.weight": 0}))),
    "namespace": lambda: tuple(hook(configured(SimpleNamespace(factor=k))) for k in (2, 3)),
    "late": lambda: (
        hook(lambda grads, state, *_: tree.scale(grads, state.step < 100)),
        hook(lambda grads, state, *_: tree.scale(grads, state.step < 2000)),
    ),
    "augment": lambda: (
        {"augment": lambda batch, key: batch._replace(x=batch.x.flip(2))},
        {"augment": lambda batch, key: batch._replace(x=batch.x.flip(3))},
    ),
    "damping": lambda: tuple(
        {"preconditioner": optim.ekfac(tiny.module(), damping=k)} for k in (0.1, 0.2)
    ),
    "period": lambda: tuple(
        {"preconditioner": optim.kfac(tiny.module(), period=k)} for k in (1, 2)
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_another_part_is_refused_and_the_same_one_made_again_goes_on(name, tmp_path):
    first, other = PAIRS[name]()
    fit(tmp_path, **first)
    with pytest.raises(InputError, match="have changed"):
        fit(tmp_path, epochs=2, **other)
    assert len(fit(tmp_path, epochs=2, **PAIRS[name]()[0]).history) == 2


def test_a_global_that_a_hook_reads_is_a_part_of_it(tmp_path, monkeypatch):
    clipped = hook(applying(lambda g: g.clamp(-LIMIT, LIMIT)))
    fit(tmp_path, **clipped)
    monkeypatch.setitem(globals(), "LIMIT", 2)
    with pytest.raises(InputError, match="the gradient hook"):
        fit(tmp_path, epochs=2, **clipped)


def test_a_change_in_what_a_factorys_file_imports_is_refused(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_rates", helper := ModuleType("my_rates"))
    monkeypatch.setattr(helper, "__file__", str(tmp_path / "my_rates.py"), raising=False)
    helper.FACTOR = 2
    (tmp_path / "parts.py").write_text(
        "import my_rates\nfrom fnrobust import optim\n"
        "def quick(lr):\n    return optim.sgd(lr * my_rates.FACTOR)\n"
    )
    settings = {"optimizer__name": f"{tmp_path}/parts.py:quick", "attack__name": "none"}
    assert train(**settings, train__epochs=1).status == 0
    helper.FACTOR = 3
    assert "changed: the optimiser" in train("--resume", **settings).err
    helper.FACTOR = 2
    assert train("--resume", **settings).status == 0


def test_a_hook_in_other_words_goes_on_and_its_log_sees_no_probe(tmp_path):
    steps, counting = [], Counting(2)

    def doubled(grads, state, *_):
        steps.append(int(state.step))
        return tree.add(grads, grads)

    fit(tmp_path, gradient_hook=counting)
    fit(tmp_path, epochs=3, gradient_hook=doubled)
    assert steps == [1, 2] and counting.calls == len(counting.losses) == 1


def test_a_hook_with_noise_of_its_own_goes_on(tmp_path):
    for epochs in (1, 2):
        draw = random.Random(epochs).random
        fit(tmp_path, epochs, gradient_hook=lambda grads, *_, u=draw: tree.scale(grads, u()))


@pytest.mark.parametrize("moving", [{"flip": 0.5}, {"pad": 1}, {"mixup": 1.0}])
def test_a_memory_of_pixels_that_augmentation_would_move_is_refused(tmp_path, moving):
    objective = pgi()["objective"]._replace(unaligned=False)
    with pytest.raises(InputError, match="would not line up"):
        fit(tmp_path / "a", objective=objective, augmentation=data.Augment(**moving))
    assert not (tmp_path / "a").exists()
    fit(tmp_path / "a", objective=objective, augmentation=data.Augment(color_jitter=0.1))
    fit(tmp_path / "b", augmentation=data.Augment(**moving), **pgi())
