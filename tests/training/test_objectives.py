import copy
from functools import partial

import pytest
import tiny
import torch
import torch.nn.functional as F

from fnrobust import attacks, optim, random, training, tree
from fnrobust.training import Batch
from fnrobust.training.objectives.factory import built_once

KEYS = random.split(random.key(0), 8)
PGD = attacks.pgd(attacks.linf(0.1), steps=3)


def prepared(objective):
    module = tiny.module().eval()

    def forward(x, train=False):
        return module(x)

    batch = objective.prepare(forward, tiny.batch(), KEYS)
    return module(batch.x), module(batch.x_adv), batch, objective.loss(forward, batch, KEYS)[0]


def test_criteria_match_timm():
    from timm import loss

    logits, y = random.normal(random.key(0), (12, 5)), torch.arange(4).repeat(3)
    soft = random.normal(random.key(1), (12, 5)).softmax(1)
    cases = [
        (training.cross_entropy(), 0.1, y, loss.LabelSmoothingCrossEntropy(0.1)),
        (training.cross_entropy(), 0, soft, loss.SoftTargetCrossEntropy()),
        (training.binary_cross_entropy(), 0.1, y, loss.BinaryCrossEntropy(0.1)),
        (training.binary_cross_entropy(threshold=0.2), 0, soft, loss.BinaryCrossEntropy(0, 0.2)),
        (training.jensen_shannon(splits=3), 0.1, y, loss.JsdCrossEntropy(3, 12, 0.1)),
    ]
    for criterion, smoothing, labels, theirs in cases:
        ours = training.standard(criterion=criterion, smoothing=smoothing)
        value = ours.loss(lambda x: x, Batch(logits, labels), KEYS)[0].mean()
        torch.testing.assert_close(value, theirs(logits, labels))


def test_trades_and_mart_follow_their_formulas():
    clean, attacked, batch, loss = prepared(training.trades(PGD, beta=3))
    divergence = F.kl_div(attacked.log_softmax(1), clean.softmax(1), reduction="none").sum(1)
    assert divergence.min() > 1e-3
    torch.testing.assert_close(
        loss, F.cross_entropy(clean, batch.y, reduction="none") + 3 * divergence
    )

    clean, attacked, batch, loss = prepared(training.mart(PGD, beta=3))
    p, q, y = clean.softmax(1)[0], attacked.softmax(1)[0], batch.y[0]
    rival = max(q[k] for k in range(5) if k != y)
    expected = -q[y].log() - (1.0001 - rival).log() + 3 * (1 - p[y]) * (p * (p / q).log()).sum()
    torch.testing.assert_close(loss[0], expected)


def plain_trades(net, x, z, y):
    clean, attacked = net(x), net(z)
    divergence = F.kl_div(attacked.log_softmax(1), clean.softmax(1), reduction="batchmean")
    return attacked, F.cross_entropy(clean, y, label_smoothing=0.2) + 6 * divergence


def plain_mart(net, x, z, y):
    clean, attacked = net(x), net(z)
    p, q = clean.softmax(1), attacked.softmax(1)
    rival, doubt = q.scatter(1, y[:, None], 0).amax(1), 1 - p.gather(1, y[:, None])[:, 0]
    more = 6 * doubt * (p * (p / q).log()).sum(1) - (1.0001 - rival).log()
    return attacked, F.cross_entropy(attacked, y) + more.mean()


def plain_clean_pass(net, x, z, y):
    net(x)
    attacked = net(z)
    return attacked, F.cross_entropy(attacked, y)


@pytest.mark.parametrize(
    ("objective", "plain"),
    [
        (partial(training.trades, smoothing=0.2), plain_trades),
        (training.mart, plain_mart),
        (partial(training.adversarial, clean_pass=True), plain_clean_pass),
    ],
    ids=["trades", "mart", "clean pass"],
)
def test_a_step_with_two_passes_has_the_weights_and_figures_of_plain_pytorch(objective, plain):
    net, x = tiny.module(dropout=0), tiny.batch().x
    y = copy.deepcopy(net)(x).argmax(1)
    method = training.Method(objective(lambda score, x, key: 1 - x), optim.sgd(0.5))
    trainer, state = tiny.start(method, net)
    state, metrics = trainer.step(state, Batch(x, y))
    attacked, loss = plain(net, x, 1 - x, y)
    loss.backward()
    torch.optim.SGD(net.parameters(), 0.5).step()
    tiny.assert_close({**state.params, **state.buffers}, dict(net.state_dict()))
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics["accuracy"] == 1 > metrics["robust_accuracy"]
    assert metrics["robust_accuracy"] == (attacked.argmax(1) == y).float().mean()


def test_trades_is_finite_on_huge_logits():
    def loss(logits):
        batch = Batch(logits, torch.tensor([1]), x_adv=logits.flip(1))
        return training.trades(PGD).loss(lambda x: x, batch, KEYS)[0], None

    value, _, grad = tree.value_and_grad(loss, torch.tensor([[200.0, 0, 0]]))
    assert value.item() == pytest.approx(200 + 6 * 200) and grad.isfinite().all()


def test_random_targets_are_uniform_over_the_other_classes():
    targets = attacks.random_targets(random.key(0), torch.full((4000,), 2), 5)
    assert (targets.bincount() / 4000).tolist() == pytest.approx(
        [0.25, 0.25, 0, 0.25, 0.25], abs=0.03
    )


def test_tied_parameters_appear_once_and_get_both_gradients():
    from fnrobust.models import functional, to_module

    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    module[1].weight = module[0].weight
    (params, buffers, apply), x = functional(module), torch.ones(2, 3)
    grads = tree.value_and_grad(lambda p: (apply(p, buffers, x)[0], None), params)[2]
    module(x).sum().backward()
    torch.testing.assert_close(grads, {name: p.grad for name, p in module.named_parameters()})
    back = to_module(module, grads, buffers)
    assert back[1].weight is back[0].weight and torch.equal(back[0].weight, grads["0.weight"])


def linear_attack(objective, y):
    """The sign of the step that an objective's FGSM takes on logits = (x − ½)·W, at x = ½."""
    x = torch.full((len(y), 3), 0.5)
    keys = random.split(random.key(0), len(y))
    z = objective.prepare(lambda z, train=False: (z - 0.5) @ WEIGHTS, Batch(x, y), keys).x_adv
    return (z - x).sign()


WEIGHTS = torch.eye(3)
STEP = attacks.fgsm(attacks.linf(0.1), noise=0)


def test_a_targeted_attack_raises_one_wrong_logit_and_lowers_the_others():
    y = torch.arange(30) % 3
    moved = linear_attack(training.adversarial(STEP, targeted=True), y)
    assert (moved.sum(1) == -1).all() and (moved.argmax(1) != y).all()
    assert len(set(moved.argmax(1)[y == 0].tolist())) == 2
    assert torch.equal(linear_attack(training.adversarial(STEP), y), 1.0 - 2 * F.one_hot(y))


def test_a_mixed_label_is_attacked_as_it_is_trained_on_unless_that_is_turned_off():
    y = torch.tensor([[0.6, 0.4, 0.0]])  # The gradient is softmax − label, with softmax = ⅓.
    assert linear_attack(training.adversarial(STEP), y).tolist() == [[-1, -1, 1]]
    assert linear_attack(training.adversarial(STEP, soft_labels=False), y).tolist() == [[-1, 1, 1]]


@pytest.mark.parametrize("name", ["adversarial", "trades", "mart"])
@pytest.mark.parametrize("mode", [False, True])
def test_the_attack_sees_batch_statistics_only_in_training_mode(name, mode):
    scores, (x, y) = [], tiny.batch()[:2]

    def attack(score, x, key):
        scores.append(score(1 - x))
        return x

    net = tiny.module(dropout=0)
    objective = getattr(training, name)(attack, attack_in_training_mode=mode)
    trainer, state = tiny.start(training.Method(objective, optim.sgd(0.1)), net)
    trainer.step(state, Batch(x, y))
    clean, attacked = net.train(mode)(x), net(1 - x)
    expected = F.cross_entropy(attacked, y, reduction="none")
    if name == "trades":
        expected = F.kl_div(attacked.log_softmax(1), clean.softmax(1), reduction="none").sum(1)
    torch.testing.assert_close(scores[0], expected)


@pytest.mark.parametrize(
    "attack",
    [attacks.apgd(STEP.threat, steps=2), attacks.pgd(STEP.threat, steps=2, start="none"), STEP],
    ids=["apgd", "pgd", "fgsm"],
)
def test_trades_starts_at_random_an_attack_that_would_stay_at_the_image(attack):
    for objective in (training.trades(attack), built_once(training.trades)(attack)):
        clean, attacked, batch, _ = prepared(objective)
        assert ((batch.x_adv - batch.x).flatten(1).abs().amax(1) > 0.05).all()
        assert attacks.kl(clean, attacked).min() > 1e-4


@pytest.mark.parametrize("mixed", [False, True])
def test_top5_accuracy_counts_the_five_largest_logits(mixed):
    logits = -torch.arange(8.0).repeat(4, 1)  # Class k has rank k, and rank 7 − k once flipped.
    y = torch.tensor([0, 4, 5, 7])
    labels = 0.7 * F.one_hot(y, 8) + 0.3 * F.one_hot(y.flip(0), 8) if mixed else y
    batch = Batch(logits, labels, x_adv=logits.flip(1))
    _, metrics = training.trades(None).loss(lambda x: x, batch, KEYS)
    assert {name: values.tolist() for name, values in metrics.items()} == {
        "accuracy": [True, False, False, False],
        "top5_accuracy": [True, True, False, False],
        "robust_accuracy": [False, False, False, True],
        "robust_top5_accuracy": [False, True, True, True],
    }
    five_classes = Batch(logits[:, :5], y % 5)
    assert list(training.standard().loss(lambda x: x, five_classes, KEYS)[1]) == ["accuracy"]


def test_a_loss_can_use_the_weights_themselves_and_the_steps_radius():
    """Interval bounds of a linear model, as a loss for certified training would take them."""

    def worst_case(weight, bias, x, y, eps):
        spread = (weight[None] - weight[y][:, None]).abs().sum(-1)
        return F.cross_entropy(
            F.linear(x.flatten(1), weight, bias) + eps * spread, y, reduction="none"
        )

    def intervals(attack):
        def loss(forward, batch, key):
            weight, bias = forward.model.params["1.weight"], forward.model.params["1.bias"]
            return worst_case(weight, bias, batch.x, batch.y, attack.threat.eps), {}

        return training.Objective(lambda forward, batch, key: batch, loss)

    build, batch = built_once(intervals), tiny.batch()
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 5))
    trainer, state = tiny.start(
        lambda eps: training.Method(build(attacks.fgsm(attacks.linf(eps))), optim.sgd(0.5)),
        net,
        settings={"eps": 0.0},
    )
    state, _ = trainer.step(state.with_settings(eps=0.125), batch)
    worst_case(*net.parameters(), batch.x, batch.y, 0.125).mean().backward()
    torch.optim.SGD(net.parameters(), 0.5).step()
    tiny.assert_close(state.params, dict(net.state_dict()))
