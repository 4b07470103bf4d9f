"""What a step and an iteration may ask of the device. Each launch costs the host microseconds,
and each wait leaves the device idle. A failure lists the lines that caused them."""

import numpy as np
import pytest
import tiny
import torch
import toys
from torch import nn

from fnrobust import attacks, evaluation, optim, random, training, tree

pytestmark = pytest.mark.cuda
FREE = {"waits": 0, "uploads": 0, "downloads": 0}


def assert_within(counts, **budgets):
    for kind, budget in budgets.items():
        assert counts[kind] <= budget, f"{counts[kind]} {kind}:\n{counts.explain(kind)}"


def added(simulated, work, few, many):
    """The events of each further unit of `work(units)`, without those of starting and ending."""
    totals = []
    for units in (few, many):
        with simulated.counting() as counts:
            work(units)
        totals.append(counts)
    for kind in list(counts):
        counts[kind] = (counts[kind] - totals[0][kind]) / (many - few)
    counts.causes -= totals[0].causes
    return counts


def warm_step(simulated, method, net=None, **execution):
    trainer, state = tiny.start(method, net, device="cuda", options={"donate": True}, **execution)
    batch = tree.map(torch.Tensor.cuda, tiny.batch())
    state, _ = trainer.step(state, batch)
    with simulated.counting() as counts:
        trainer.step(state, batch)
    return counts


LINF, SGD = attacks.linf(0.1), optim.sgd(0.1, momentum=0.9)
TRADES = training.trades(attacks.pgd(LINF, steps=2))
# Budgets of launches are about a tenth above the count. Lower one when you save launches.
METHODS = {
    "fgsm": (training.Method(training.adversarial(attacks.fgsm(LINF)), SGD), 220),
    "trades-awp": (training.Method(TRADES, SGD, optim.awp()), 560),
    "apgd-arwp-ema": (tiny.method, 390),
}


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", METHODS)
def test_an_eager_step_never_waits_or_copies(simulated, name, precision):
    method, launches = METHODS[name]
    counts = warm_step(simulated, method, precision=precision, channels_last=True)
    assert_within(counts, **FREE, launches=launches * (1 if precision == "float32" else 1.3))


def test_a_captured_step_is_one_replay_and_the_copies_of_its_batch_and_metrics(simulated):
    counts = warm_step(simulated, tiny.method, cuda_graph=True)
    assert counts["replays"] == 1
    assert_within(counts, **FREE, captures=0, launches=7)


@pytest.mark.parametrize("part", ["sgd", "adamw", "ema", "arwp"])
def test_an_update_takes_the_fused_route_whatever_the_number_of_layers(simulated, part):
    def update(layers):
        net = nn.Sequential(*[tiny.module()[:2] for _ in range(layers)])
        net = net.cuda().to(memory_format=torch.channels_last)
        params, buffers = tree.map(
            torch.detach, (dict(net.named_parameters()), dict(net.named_buffers()))
        )
        rate, key = torch.full((), 0.1, device="cuda"), random.key(0, "cuda")
        if part == "ema":
            state = optim.ema(rate).init((params, buffers))
            work = lambda: optim.ema(rate).update(state, (params, buffers))  # noqa: E731
        elif part == "arwp":
            state = optim.arwp(rate).init(params)
            work = lambda: optim.arwp(rate).apply(lambda p, b: (p, None), params, state, None, key)  # noqa: E731
        else:
            state = getattr(optim, part)(rate).init(params)
            work = lambda: getattr(optim, part)(rate).update(params, state, params)  # noqa: E731
        with simulated.counting() as counts:
            work()
        return counts

    assert_within(update(8), **FREE, launches=update(2)["launches"])


@pytest.mark.parametrize(
    ("name", "norm", "launches"),
    [
        ("pgd", "linf", 22),
        ("pgd", "l2", 32),
        ("apgd", "linf", 44),
        ("apgd", "l2", 60),
        ("apgd", "l1", 345),
    ],
)
def test_an_iteration_of_a_training_attack_never_waits(simulated, name, norm, launches):
    module, (x, y, *_) = tiny.module().eval().cuda(), tree.map(torch.Tensor.cuda, tiny.batch())
    keys = random.split(random.key(0, "cuda"), len(x))

    def attack(steps):
        built = getattr(attacks, name)(attacks.threat_model(norm, 0.1), steps=steps)
        built(lambda z: attacks.cross_entropy(module(z), y), x, keys)

    assert_within(added(simulated, attack, 2, 6), **FREE, launches=launches)


@pytest.mark.parametrize(("name", "launches"), [("apgd-ce", 5), ("fab-t", 5), ("square", 3)])
def test_an_iteration_of_an_evaluation_is_replayed_and_seldom_waits(simulated, name, launches):
    module, x = tiny.module().eval(), tiny.batch().x
    y, threat = module(x).argmax(1), attacks.linf(1e-6)  # Every example lasts to the end.
    module.cuda()

    def evaluate(steps):
        stage = evaluation.Stage(name, steps=steps, **({"targets": 1} if name == "fab-t" else {}))
        assert evaluation.evaluate(module, x, y, threat, [stage]).robust_correct == len(x)

    counts = added(simulated, evaluate, 70, 120)
    assert counts["replays"] > 0.9
    assert_within(counts, waits=0.1, uploads=0.1, downloads=0.1, captures=0, launches=launches)


@pytest.mark.parametrize("resident", [True, False])
def test_the_loop_adds_little_to_a_captured_step(simulated, train, tmp_path, monkeypatch, resident):
    if not resident:
        monkeypatch.setattr("fnrobust.data.loading.resident._GPU_SHARE", 0)

    def run(steps):
        images, labels = toys.images(4 * steps)
        (folder := tmp_path / str(steps)).mkdir()
        for split in ("train", "val"):
            np.savez(folder / f"{split}.npz", images=images, labels=labels)
        settings = {"execution__device": "cuda", "execution__cuda_graph": "true"}
        settings.update(data__source=folder)
        settings.update(train__epochs=1, train__batch_size=4, validation__every=0)
        result = train("--attack=fgsm", out=f"run{steps}", **settings)
        assert result.status == 0, result.err

    counts = added(simulated, run, 25, 50)
    uploads = 2 if resident else 5  # The rate, and the rows to take or else the batch itself.
    assert counts["replays"] == 1
    assert_within(counts, waits=0.1, downloads=0.1, uploads=uploads + 1, captures=0, launches=18)
