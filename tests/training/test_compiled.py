import pytest
import tiny
import torch
from functorch.compile import make_boxed_func
from tiny import assert_close, run, start
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters

from fnrobust import attacks, optim, random, training, tree
from fnrobust.models import ModelSpec, create_model
from fnrobust.speed.switches import tf32_products
from fnrobust.training import Batch, Method

slow, cuda = pytest.mark.slow, pytest.mark.cuda
BACKENDS = ["aot_eager", pytest.param("inductor", marks=slow)]


def whole(step):
    return torch.compile(step, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_compiled_matches_eager_and_new_settings_do_not_recompile(backend, accumulate):
    def train(trainer, state):
        state, _ = run(trainer.step, state, 1)
        with torch.compiler.set_stance("fail_on_recompile"):
            return run(trainer.step, state.with_settings(lr=0.2, eps=0.3, sigma=0.05))

    counters.clear()
    options = {"accumulate": accumulate, "channels_last": True}
    fast = train(*start(compile=True, backend=backend, options={"donate": True}, **options))
    assert counters["stats"]["unique_graphs"] >= 3 and not counters["graph_break"]
    assert_close(fast, train(*start(**options)))


def test_a_compiled_step_leaves_its_input_alone_unless_it_is_donated():
    method = Method(training.standard(), optim.sgd(0.1))
    for donate in (False, True):
        trainer, state = start(
            method, compile=True, backend="aot_eager", options={"donate": donate}
        )
        new, _ = trainer.step(state, tiny.batch())
        assert (new.step, state.step) == (1, donate)
        assert (new.params["0.weight"] is state.params["0.weight"]) == donate


@pytest.mark.parametrize("backend", BACKENDS)
def test_donating_spares_an_optimiser_that_keeps_the_previous_weights(backend):
    def update(grads, previous, params):
        return tree.map(
            lambda g, old, w: 0.9 * (w - old) - 0.1 * g, grads, previous, params
        ), params

    heavy_ball = optim.Transform(lambda params: tree.map(torch.clone, params), update)
    method = Method(training.standard(), heavy_ball)
    trainer, state = start(method, compile=True, backend=backend, options={"donate": True})
    reference, same = start(Method(training.standard(), optim.sgd(0.1, momentum=0.9)))
    assert_close(run(trainer.step, state)[0].params, run(reference.step, same)[0].params)


@pytest.mark.parametrize("allowed", [False, True])
def test_both_of_torchs_tf32_switches_stay_readable(allowed):
    with tf32_products(not allowed), tf32_products(allowed):
        assert torch.get_float32_matmul_precision() == ("high" if allowed else "highest")
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_stack_matches_an_eager_one(backend):
    states = tree.stack([start(net=tiny.module(i))[1] for i in range(2)])
    batches = tree.stack([tiny.batch(0), tiny.batch(1)])
    eager = start(options={"stacked": True})[0].step(states, batches)
    counters.clear()
    trainer, _ = start(compile=True, backend=backend, options={"stacked": True, "donate": True})
    assert_close(trainer.step(states, batches), eager)
    assert not counters["graph_break"]


def _methods():
    threat, net = attacks.l2(0.5), tiny.module()
    pgd, sgd, plain = attacks.pgd(threat, steps=1), optim.sgd(0.1), training.standard()
    jsd = training.standard(criterion=training.jensen_shannon(splits=2))
    bce = training.binary_cross_entropy(threshold=0.2)
    return {
        "fgsm-clean-pass": Method(training.adversarial(attacks.fgsm(threat), clean_pass=True), sgd),
        "targeted-bce": Method(training.adversarial(pgd, targeted=True, criterion=bce), sgd),
        "apgd-l1": Method(training.adversarial(attacks.apgd(attacks.l1(3), steps=1)), sgd),
        "trades-awp": Method(training.trades(pgd), sgd, optim.awp()),
        "noisy-mart-sam": Method(
            training.gaussian(training.mart(pgd), sigma=0.1), sgd, optim.sam()
        ),
        "jsd-marwp": Method(jsd, sgd, optim.mixed_rwp(eta=1.0)),
        "kfac": Method(plain, sgd, preconditioner=optim.kfac(net)),
        "ekfac": Method(plain, sgd, preconditioner=optim.ekfac(net)),
    }


@slow
@pytest.mark.parametrize("name", _methods())
def test_each_method_compiles_whole(name):
    trainer, state = start(_methods()[name])
    batch = (tiny.batch(0), tiny.batch(1)) if "marwp" in name else tiny.batch()
    state = trainer.refresh(state, batch)
    assert_close(whole(trainer.step)(state, batch), trainer.step(state, batch), 1e-4)


@pytest.mark.parametrize(
    "precision",
    ["float32", pytest.param("bfloat16", marks=slow), pytest.param("float16", marks=slow)],
)
def test_each_precision_compiles_whole(precision):
    trainer, state = start(precision=precision)
    tolerance = 1e-5 if precision == "float32" else 2e-2
    batch = tiny.batch()
    assert_close(whole(trainer.step)(state, batch), trainer.step(state, batch), tolerance)


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet10t", {}),
        ("vit_tiny_patch16_224", {"depth": 2, "drop_rate": 0.1}),
        ("convnext_atto", {"depths": (1, 1, 1, 1)}),
    ],
)
def test_timm_models_compile_whole(name, options):
    net = create_model(ModelSpec(name, 5, options={**options, "drop_path_rate": 0.1}), seed=0)
    trainer, state = start(net=net)
    batch = Batch(random.uniform(random.key(0), (8, 3, 32, 32)), tiny.batch().y)
    fast, eager = whole(trainer.step)(state, batch), trainer.step(state, batch)
    assert_close((fast[0].params, fast[1]), (eager[0].params, eager[1]), 1e-3)


@cuda
@pytest.mark.parametrize(
    ("precision", "compile"),
    [
        ("float32", False),
        ("bfloat16", False),
        ("float16", False),
        ("bfloat16", True),
        ("float16", True),
    ],
)
def test_a_cuda_graph_matches_the_eager_step(compile, precision):
    def train(trainer, state):
        state, _ = run(trainer.step, state, 2, "cuda")
        return run(trainer.step, state.with_settings(lr=0.01, eps=0.3), 2, "cuda")

    shared = {"device": "cuda", "precision": precision, "channels_last": True}
    eager = train(*start(**shared))
    graph = train(*start(compile=compile, cuda_graph=True, options={"donate": True}, **shared))
    assert_close(graph[0].params, eager[0].params, 1e-3 if precision == "float32" else 1e-2)
    assert graph[0].step == 4


@cuda
@pytest.mark.parametrize("name", _methods())
def test_each_method_is_captured_and_agrees_with_the_cpu(name):
    batch = (tiny.batch(0), tiny.batch(1)) if "marwp" in name else tiny.batch()
    results = []
    for device in ("cpu", "cuda"):
        trainer, state = start(
            _methods()[name], device=device, cuda_graph=device == "cuda", options={"donate": True}
        )
        placed = tree.map(lambda t, device=device: t.to(device), batch)
        for _ in range(2):
            state, _ = trainer.step(trainer.refresh(state, placed), placed)
        results.append(state.params)
    assert_close(*results, 1e-2)


@slow
def test_a_compiled_stack_grows_with_neither_the_attack_nor_its_members():
    def sizes(steps, members):
        counts = []

        def counting(graph, inputs):
            counts.append(len(graph.graph.nodes))
            return make_boxed_func(graph.forward)

        method = Method(
            training.adversarial(attacks.pgd(attacks.linf(0.1), steps=steps)), optim.sgd(0.1)
        )
        states = tree.stack([start(method, tiny.module(i, 0))[1] for i in range(members)])
        batches = tree.stack([tiny.batch(i) for i in range(members)])
        options = {"net": tiny.module(dropout=0), "options": {"stacked": True}}
        backend = aot_autograd(fw_compiler=counting, bw_compiler=counting)
        found = start(method, compile=True, backend=backend, **options)[0].step(states, batches)
        assert_close(found, start(method, **options)[0].step(states, batches))
        return counts

    assert sizes(steps=1, members=2) == sizes(steps=3, members=3)
