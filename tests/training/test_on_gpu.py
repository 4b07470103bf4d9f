"""Memory and launches of a step on a GPU."""

import oddities
import pytest
import tiny
import torch
import torch.nn.functional as F
from remembering import SIZES, batches, kept, net, prior_guided, prior_guided_by_torch
from tiny import assert_close, run, start
from torch import nn

from fnrobust import InputError, attacks, models, optim, random, training, tree
from fnrobust.training import Method

pytestmark = pytest.mark.cuda
GRAPH = {"cuda_graph": True, "device": "cuda"}


def on_gpu(values):
    return tree.map(lambda t: t.to("cuda"), values)


@pytest.mark.parametrize("options", [{}, {"cuda_graph": True}, {"precision": "float16"}], ids=str)
def test_an_average_on_the_host_equals_one_on_the_device(options):
    def train(**more):
        trainer, state = start(device="cuda", options={"donate": True}, **options, **more)
        state, _ = run(trainer.step, state, 1, "cuda")
        if state.loss_scale is not None:
            state.loss_scale.value.fill_(2.0**40)  # The next steps are skipped.
        return run(trainer.step, state, 2, "cuda")[0]

    state = train(ema_on_cpu=True)
    assert all(t.is_cpu for t in tree.leaves(state.ema))
    assert_close(state, train(), 1e-4)


def test_a_captured_step_remembers():
    options = {"sizes": SIZES, "donate": True}
    trainer, state = start(Method(prior_guided(), optim.sgd(0.3)), net(), options=options, **GRAPH)
    for batch in batches():
        state, _ = trainer.step(state, on_gpu(batch))
    assert_close(kept(state), prior_guided_by_torch(), 2e-3)


@pytest.mark.parametrize("kind", [oddities.Checkpointed, oddities.Reentrant])
def test_a_checkpointing_model_on_a_gpu(kind):
    def train(module):
        trainer, state = start(net=module, device="cuda")
        return run(trainer.step, state, 2, "cuda")

    assert_close(train(kind(dropout=0.3)), train(oddities.Plain(dropout=0.3)), 1e-3)


def test_normalised_images_are_refused_before_a_capture():
    method = Method(training.adversarial(attacks.fgsm(attacks.linf(0.1))), optim.sgd(0.1))
    trainer, state = start(method, options={"donate": True}, **GRAPH)
    with pytest.raises(InputError, match="Normalise inside"):
        trainer.step(state, on_gpu(tiny.batch()._replace(x=4 * tiny.batch().x - 2)))


def weights(depth):
    block = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Linear(6, 4)]
    shapes = [p.shape for layer in block for p in layer.parameters()] * depth
    values = [random.normal(random.key(i), shape) for i, shape in enumerate(shapes)]
    return [t.to(memory_format=torch.channels_last) if t.ndim == 4 else t for t in values]


def arwp_step(params, sigma):
    noise = optim.arwp(sigma)
    state = tree.map(lambda f: f + 1, noise.init(params))
    key = random.key(0, sigma.device)
    return lambda: noise.apply(lambda moved, batch: (moved, None), params, state, None, key)[:2]


def ema_step(params, decay):
    average = tree.map(lambda t: 1 - t, params)
    return lambda: optim.ema(decay).update(average, params)


@pytest.mark.parametrize("step", [arwp_step, ema_step])
@pytest.mark.parametrize("setting", [0.0, 0.3, 0.9, 1.0])
def test_ema_and_arwp_give_the_cpus_values(step, setting):
    given = weights(3), torch.tensor(setting)
    exact = step is ema_step and setting in (0, 1)
    assert_close(step(*on_gpu(given))(), step(*given)(), 0 if exact else 1e-4)


@pytest.mark.parametrize("step", [arwp_step, ema_step])
def test_their_launches_do_not_grow_with_the_depth(step, simulated):
    launches = []
    for depth in (2, 6):
        call = step(*on_gpu((weights(depth), torch.tensor(0.5))))
        with simulated.counting() as counts:
            call()
        launches.append(counts["launches"])
    assert launches[0] == launches[1], counts.explain("launches")


def test_small_cnn_pools_under_deterministic():
    module = models.create_model(models.ModelSpec(size=(44, 52)), seed=0)
    x = random.uniform(random.key(0), (2, 3, 44, 52))

    def response(module, x):
        return tree.value_and_grad(lambda z: (F.softplus(module(z)), None), x)

    expected = response(module, x)
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(response(module.cuda(), x.cuda()), expected, 2e-3)
    finally:
        torch.use_deterministic_algorithms(False)
