"""Optimisers of torch.optim and timm through `from_torch`, each against the optimiser itself."""

import pytest
import timm.optim
import tiny
import torch
import toys
from safetensors.torch import load, save
from tiny import assert_close, run, start

from fnrobust import InputError, optim, random, training, tree
from fnrobust.optim.optimizers.by_name import defaults_of, optimizer_class

SHAPES = {"a.kernel": (4, 3, 2, 2), "b.matrix": (5, 4), "c.bias": (5,)}
RATES = [0.0, 0.02, 0.01, 0.03, 0.01, 0.02, 0.01, 0.005]

TORCH = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "AdamW", "ASGD", "NAdam", "Rprop", "SGD"]
REFUSED = {
    "torch/LBFGS": "cannot take a step",
    "torch/SparseAdam": "cannot take a step",
    "torch/Muon": "cannot take a step",  # It takes only matrices.
    "timm/adahessian": "cannot take a step",
}
# These need other packages. Kron draws at random and is refused, but takes a minute to compile.
LEFT_OUT = ["fused*", "bnb*", "kron*"]
TIMM = [f"timm/{name}" for name in timm.optim.list_optimizers(exclude_filters=LEFT_OUT)]
NAMES = [f"torch/{name}" for name in TORCH] + [name for name in TIMM if name not in REFUSED]


def tensors(seed):
    return {name: random.normal(random.key(seed), shape) for name, shape in SHAPES.items()}


def through_a_file(state, like):
    stored = load(save({name: t.contiguous() for name, t in tree.named(state).items()}))
    return tree.flatten(like)[1]([stored[name] for name in tree.named(like)])


@pytest.mark.parametrize("name", NAMES)
def test_the_steps_are_the_optimisers_own_though_the_state_is_stored_after_each(name):
    kind = optimizer_class(name)
    wanted = {"weight_decay": 0.1, "momentum": 0.8}
    options = {key: value for key, value in wanted.items() if key in defaults_of(kind)}
    weights = tensors(0)
    kernel, matrix, bias = weights.values()
    groups = [{"params": [kernel, matrix]}, {"params": [bias], "weight_decay": 0.0}]
    reference = kind(groups, lr=0.01, **options)
    options.update(mask=optim.decay_mask(weights, "rank"), peak_lr=0.01)
    state = fresh = optim.from_torch(kind, 0.01, **options).init(weights)
    rates = RATES[1:] if name == "torch/Rprop" else RATES  # Its steps scale with its first rate.
    for step, lr in enumerate(rates, 1):
        params, grads = tree.map(torch.clone, weights), tensors(step)
        inputs = (grads, state, params)
        copies = tree.map(torch.clone, inputs)
        updates, state = optim.from_torch(kind, lr, **options).update(*inputs)
        assert_close(inputs, copies, 0)
        state = through_a_file(state, fresh)

        for group in reference.param_groups:
            group["lr"] = lr
        for key, weight in weights.items():
            weight.grad = grads[key]
        reference.step()
        assert_close(updates, tree.map(torch.sub, weights, params), 0)
    assert all(update.any() for update in updates.values())


@pytest.mark.parametrize("name", REFUSED)
def test_an_optimiser_that_cannot_work_is_refused_before_training(name):
    with pytest.raises(InputError, match=REFUSED[name]):
        optim.from_torch(optimizer_class(name), 0.01).init(tensors(0))


def test_state_that_could_not_be_resumed_is_refused():
    class Counting(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            self.param_groups[0]["params"][0].data += self.calls

    class Noisy(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data += torch.randn(())

    class Growing(torch.optim.Adam):
        def step(self):
            super().step()
            for entry in self.state.values():
                if entry["step"] == 5:
                    entry["slow"] = entry["exp_avg"].clone()

    generator = torch.get_rng_state()
    for kind in (Counting, Noisy):
        with pytest.raises(InputError, match=f"{kind.__name__} does not repeat"):
            optim.from_torch(kind, 0.01).init(tensors(0))
    assert torch.equal(generator, torch.get_rng_state())
    with pytest.raises(InputError, match="give `peak_lr`"):
        optim.from_torch(optimizer_class("timm/adamc"), 0.01, weight_decay=0.1).init(tensors(0))
    growing = optim.from_torch(Growing, 0.01)
    state = growing.init(tensors(0))
    with pytest.raises(InputError, match="Growing changes the entries"):
        for _ in range(5):
            _, state = growing.update(tensors(1), state, tensors(0))


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'adagrad'"):
        optimizer_class("torch/Adagard")
    with pytest.raises(InputError, match="Did you mean 'adan'"):
        optimizer_class("timm/adann")


def method_with(optimizer):
    def method(lr):
        return training.Method(
            training.standard(), optim.chain(optim.clip_by_norm(1), optimizer(lr))
        )

    return method


ADAPTED = method_with(lambda lr: optim.from_torch(torch.optim.AdamW, lr, weight_decay=lr))


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"compile": True, "backend": "eager"},
        {"precision": "float16"},
        pytest.param({"device": "cuda", "precision": "float16"}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_a_trainer_takes_an_adapted_optimiser_as_it_takes_ours(how):
    results = []
    for method in (ADAPTED, method_with(lambda lr: optim.adamw(lr, weight_decay=lr))):
        trainer, state = start(method, settings={"lr": 0.01}, options={"donate": True}, **how)
        if state.loss_scale:
            state.loss_scale.value.fill_(2.0**19)  # So the first steps are skipped.
        results.append(run(trainer.step, state, 6, how.get("device", "cpu"))[0])
    assert_close(results[0].params, results[1].params, 1e-3)
    assert 0 < results[1].optimizer[1].steps <= (5 if "precision" in how else 6)


def test_an_adapted_optimiser_is_not_stacked_captured_or_differentiated():
    for how in ({"options": {"stacked": True}}, {"cuda_graph": True, "options": {"donate": True}}):
        with pytest.raises(InputError, match="cannot be stacked or captured"):
            start(ADAPTED, settings={"lr": 0.01}, **how)
    params = {"w": tiny.batch().x}
    state = optim.from_torch(torch.optim.SGD, 0.1).init(params)
    with pytest.raises(InputError, match="differentiated"):
        lr = torch.tensor(0.1, requires_grad=True)
        optim.from_torch(torch.optim.SGD, lr).update(params, state, params)


def test_a_run_with_an_adapted_optimiser_resumes_exactly(train, tmp_path, monkeypatch):
    settings = {"optimizer__name": "timm/adan", "attack__name": "fgsm"}
    whole = train(out="whole", **settings)
    assert whole.status == 0, whole.err
    with toys.interrupted_at(monkeypatch, 8):
        assert train(out="cut", **settings).status != 0
    assert train("--resume", out="cut", **settings).status == 0
    toys.assert_same_run(whole.path, tmp_path / "cut")
