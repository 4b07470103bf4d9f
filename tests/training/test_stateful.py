"""Objectives with state, features and a teacher, each against a loop in plain PyTorch."""

import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from remembering import (
    DATA,
    EPS,
    POSITIONS,
    SIZES,
    batches,
    descend,
    kept,
    net,
    prior_guided,
    prior_guided_by_torch,
    trained,
)
from tiny import assert_close, start

from fnrobust import InputError, attacks, optim, training, tree
from fnrobust.training import Method, Objective
from fnrobust.training.objectives.factory import built_once


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 4},
        {"donate": True},
        {"donate": True, "compile": True, "backend": "eager"},
    ],
    ids=str,
)
def test_memory_and_shared_state(options):
    assert_close(kept(trained(prior_guided(), **options)), prior_guided_by_torch())


@pytest.mark.parametrize("donate", [False, True])
def test_memory_is_stacked_and_is_written_in_place_only_if_donated(donate):
    method, options = Method(prior_guided(), optim.sgd(0.3)), {"sizes": SIZES}
    states = tree.stack([start(method, net(i), options=options)[1] for i in range(2)])
    trainer = start(method, net(), options={"stacked": True, "donate": donate, **options})[0]
    first = states.objective.memory["delta"]
    for batch in batches():
        states, _ = trainer.step(states, tree.stack([batch, batch]))
    assert_close(kept(states), tree.stack([prior_guided_by_torch(i) for i in range(2)]))
    assert first.any() == donate


def test_a_step_that_float16_skips_is_not_remembered():
    method = Method(prior_guided(), optim.sgd(0.3))
    trainer, state = start(method, net(), options={"sizes": SIZES}, precision="float16")
    state.loss_scale.value.fill_(2.0**40)
    assert_close(trainer.step(state, batches()[0])[0].objective, state.objective, 0)


def test_both_batches_of_a_pair_are_remembered():
    method = Method(
        prior_guided()._replace(update=lambda s, m: s), optim.sgd(0.3), optim.mixed_rwp()
    )
    trainer, state = start(method, net(), options={"sizes": SIZES})
    state, _ = trainer.step(state, tuple(batches()[:2]))
    assert state.objective.memory["seen"].tolist() == [1] * 10 + [0, 1]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_free_training_gets_both_gradients_from_one_pass(accumulate):
    passes = []

    def prepare(forward, batch, key):
        return batch._replace(x_adv=(batch.x + batch.shared[batch.index]).clamp(0, 1))

    def loss(forward, batch, key):
        passes.append(None)
        return F.cross_entropy(forward(batch.x_adv), batch.y, reduction="none"), {}

    free = Objective(
        prepare,
        loss,
        shared=lambda sizes: torch.zeros(sizes.batch_size, *sizes.shape),
        update=lambda delta, memory: (delta + memory["input_gradient"]).clamp(-EPS, EPS),
        input_gradient=True,
    )
    state, module, delta = trained(free, accumulate=accumulate), net(), 0
    for rows in POSITIONS:
        z = (DATA.x[rows] + delta).clamp(0, 1).requires_grad_()
        descend(module, F.cross_entropy(module(z), DATA.y[rows]))
        delta = (delta + 8 * z.grad).clamp(-EPS, EPS)
    assert_close((state.params, state.objective.shared), (dict(module.state_dict()), delta))
    assert len(passes) == 3 * accumulate


def keeping_features(teacher):
    """Keep the features of attacked images near those that the teacher gives the clean ones."""

    def distance(forward, batch, z):
        return (forward.features(z)[1] - batch.memory["target"]).square().sum(1)

    def prepare(forward, batch, key):
        batch = batch._replace(memory={"target": forward.teacher.features(batch.x)[1]})
        begin = batch.x.flip(-1)
        grad = tree.value_and_grad(lambda z: (distance(forward, batch, z), None), begin)[2]
        return batch._replace(x_adv=(batch.x + EPS * grad.sign()).clamp(0, 1))

    def loss(forward, batch, key):
        agrees = forward.teacher(batch.x).argmax(1) == batch.y
        return distance(forward, batch, batch.x_adv) / 64, {"teacher": agrees}

    return Objective(prepare, loss, teacher=teacher)


@pytest.mark.parametrize(
    ("own", "options"),
    [
        (False, {}),
        (True, {}),
        pytest.param(False, {"compile": True, "backend": "eager"}, marks=pytest.mark.slow),
    ],
)
def test_features_and_a_frozen_teacher(own, options):
    teacher, module = net() if own else tiny.module(1), net()
    state = trained(keeping_features("initial" if own else copy.deepcopy(teacher)), **options)
    for rows in POSITIONS:
        x, target = DATA.x[rows], teacher.eval()[:5](DATA.x[rows]).detach()
        begin = x.flip(-1).requires_grad_()
        (grad,) = torch.autograd.grad((module[:5](begin) - target).square().sum(), begin)
        descend(module, F.mse_loss(module[:5]((x + EPS * grad.sign()).clamp(0, 1)), target))
    assert_close(state.params, dict(module.state_dict()))
    assert_close(
        {k: v for part in state.objective.teacher for k, v in part.items()},
        dict(teacher.state_dict()),
        0,
    )


def test_features_of_a_named_layer():
    seen = []

    def loss(forward, batch, key):
        logits, features = forward.features(batch.x, layers.pop())
        seen.append(features)
        return logits.sum(1), {}

    layers, objective = ["7", "0"], training.Objective(lambda f, batch, k: batch, loss)
    trainer, state = start(Method(objective, optim.sgd(0.1)))
    trainer.step(state, DATA)
    assert torch.equal(seen[0], DATA.x)
    with pytest.raises(InputError, match=r"'7'.*Choose from: 0, 5"):
        trainer.step(state, DATA)


def test_a_factory_runs_once_and_its_attack_follows_the_radius():
    runs, radii = [], []

    def factory(attack):
        runs.append(None)
        inner = training.adversarial(attack)

        def loss(forward, batch, key):
            radii.append((float(attack.threat.eps), float((batch.x_adv - batch.x).abs().max())))
            return inner.loss(forward, batch, key)

        return training.Objective(inner.prepare, loss)

    build = built_once(factory)
    trainer, state = start(
        lambda eps: Method(build(attacks.fgsm(attacks.linf(eps))), optim.sgd(0.1)),
        settings={"eps": 1},
    )
    for eps in (0.125, 0.25):
        trainer.step(state.with_settings(eps=eps), DATA)
    assert len(runs) == 1 and radii == [pytest.approx((eps, eps)) for eps in (0.125, 0.25)]
    with pytest.raises(InputError, match="not in the factory"):
        built_once(lambda attack: attack.threat)
    with pytest.raises(InputError, match=r"must return a training\.Objective"):
        built_once(lambda attack: attack)


def test_mistakes_are_named():
    method = Method(prior_guided(), optim.sgd(0.1))
    with pytest.raises(InputError, match="needs `sizes`"):
        start(method)
    with pytest.raises(InputError, match="stream"):
        start(method, options={"sizes": SIZES._replace(examples=None)})
    trainer, state = start(method, options={"sizes": SIZES})
    with pytest.raises(InputError, match="need positions"):
        trainer.step(state, tiny.batch())
    for notes, message in [(torch.zeros(5), "a row for each of 8"), (torch.zeros(8, 2), "shape")]:
        wrong = Objective(
            lambda f, batch, k: batch,
            lambda f, batch, k, notes=notes: (f(batch.x).sum(1), {}, {"a": notes}),
            lambda sizes: {"a": torch.zeros(3)},
        )
        with pytest.raises(InputError, match=message):
            trained(wrong)
