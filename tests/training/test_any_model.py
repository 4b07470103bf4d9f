"""Whatever way a model is written in, a step does what plain PyTorch does, or refuses."""

import copy

import oddities
import pytest
import tiny
import torch
import torch.nn.functional as F
from oddities import Plain
from tiny import assert_close, run, start
from torch import nn

from fnrobust import InputError, attacks, models, optim, random, training, tree
from fnrobust.training import Batch, Execution, Method, make_trainer

LINF = attacks.linf(0.05)
FGSM = Method(training.adversarial(attacks.fgsm(LINF, noise=0)), optim.sgd(0.5))
TRADES = Method(training.trades(attacks.pgd(LINF, steps=2)), optim.sgd(0.5), optim.sam())


def name_of(kind):
    return kind.__name__


def by_torch(module, steps=3, loss=F.cross_entropy, batch=tiny.batch):
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    for i in range(steps):
        x, y = batch(i)[:2]
        z = x.clone().requires_grad_()
        z = (x + 0.05 * torch.autograd.grad(loss(module.eval()(z), y), z)[0].sign()).clamp(0, 1)
        optimizer.zero_grad()
        loss(module.train()(z), y).backward()
        optimizer.step()
    return dict(module.state_dict())


def weights(state):
    return {**state.params, **state.buffers}


@pytest.mark.parametrize("kind", oddities.SAME, ids=name_of)
def test_steps_equal_an_ordinary_loop(kind):
    trainer, state = start(FGSM, kind())
    assert_close(weights(run(trainer.step, state)[0]), by_torch(Plain()))


@pytest.mark.parametrize("kind", [oddities.Checkpointed, oddities.Reentrant], ids=name_of)
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "compile": True, "backend": "eager"}])
def test_a_checkpointing_model_takes_the_same_steps(kind, options):
    trainer, state = start(TRADES, kind(dropout=0.3), **options)
    plain, same = start(TRADES, Plain(dropout=0.3), accumulate=options.get("accumulate", 1))
    assert_close(run(trainer.step, state, 2), run(plain.step, same, 2))


def saved_bytes(trainer, state, batch):
    """What a step keeps for its backward passes, but for what a checkpoint computes again."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: (sizes.append(t.nbytes * (t.shape[:1] == batch.y.shape)), t)[1], lambda t: t
    ):
        return trainer.step(state, batch), sum(sizes)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {"drop_path_rate": 0.2}),
        ("test_vit", {"drop_path_rate": 0.2, "depth": 3}),
        ("test_convnext", {}),
        ("sequence", {}),
    ],
)
def test_recomputing_gives_the_same_step_and_keeps_less(name, options):
    if name == "sequence":
        block = [nn.Conv2d(3, 3, 3, 1, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)]
        layers = [copy.deepcopy(layer) for layer in block * 6]
        net = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(3072, 5))
    else:
        net = models.create_model(models.ModelSpec(name, 5, options=options), seed=0)
    batch = Batch(random.uniform(random.key(0), (7, 3, 32, 32)), tiny.batch(count=7).y)

    def step(**execution):
        trainer, state = start(FGSM, net, tuned=False, **execution)
        return saved_bytes(trainer, trainer.step(state, batch)[0], batch)

    (expected, much), (found, little) = step(), step(recompute=True)
    assert_close(found, expected, 1e-4)
    assert little < 0.7 * much
    if name != "sequence":
        net.set_grad_checkpointing()
        assert_close(step()[0], expected, 1e-4)


def test_recomputing_is_refused_where_it_cannot_act():
    with pytest.raises(InputError, match="no blocks"):
        start(FGSM, Plain(), recompute=True)
    net = oddities.Checkpointed()
    trainer, state = start(FGSM._replace(preconditioner=optim.kfac(net)), net)
    with pytest.raises(InputError, match="K-FAC"):
        trainer.refresh(state, tiny.batch())


@pytest.mark.parametrize("kind", oddities.CUT, ids=name_of)
@pytest.mark.parametrize("how", ["step", "check", "stacked", "compiled"])
def test_an_attack_that_would_see_no_gradient_is_refused(kind, how):
    options = {"stacked": how == "stacked"}
    method = FGSM._replace(objective=training.adversarial(attacks.pgd(LINF, steps=1)))
    trainer, state = start(method, kind(), options=options, compile=how == "compiled")
    given = tree.stack([(state, tiny.batch())] * 2) if how == "stacked" else (state, tiny.batch())
    with pytest.raises(InputError, match=oddities.CUT[kind]):
        (trainer.check if how == "check" else trainer.step)(*given)


def test_a_missing_gradient_is_refused_when_the_caller_compiles_the_step():
    trainer, state = start(FGSM, oddities.Detached())
    with pytest.raises(Exception, match="would learn nothing"):
        torch.compile(trainer.step, fullgraph=True, backend="eager")(state, tiny.batch())


@pytest.mark.parametrize("kind", oddities.CUT, ids=name_of)
def test_such_a_model_still_trains_where_no_gradient_is_needed(kind):
    for objective in (training.standard(), training.adversarial(lambda f, x, k: LINF.sample(k, x))):
        trainer, state = start(Method(objective, optim.sgd(0.5)), kind())
        new, _ = trainer.step(state, tiny.batch())
        assert not torch.equal(new.params["head.weight"], state.params["head.weight"])


def test_a_frozen_backbone_is_attacked_through():
    def probe():
        module = Plain()
        models.freeze(module, ["features"])
        return module

    trainer, state = start(FGSM, probe())
    state, metrics = run(trainer.step, state)
    reference = probe()
    reference.bn.eval().train = lambda mode: reference.bn  # Torch would update its statistics.
    assert_close(weights(state), by_torch(reference))
    assert metrics["unmoved"] == 0


def test_images_that_the_attack_left_alone_are_counted():
    def half(score, x, key):
        return torch.cat([x[:2], LINF.sample(key, x)[2:]])

    trainer, state = start(Method(training.adversarial(half), optim.sgd(0.1)))
    assert trainer.step(state, tiny.batch())[1]["unmoved"] == 0.25


def by_hand(score, x, key):
    return (x + 0.05 * tree.value_and_grad(lambda z: (score(z), None), x)[2].sign()).clamp(0, 1)


@pytest.mark.parametrize("attack", [by_hand, attacks.pgd(LINF, steps=1)], ids=["own", "pgd"])
@pytest.mark.parametrize("how", ["later step", "augment", "stacked", "compiled whole"])
def test_normalised_images_are_refused(attack, how):
    def normalised(batch, key=None):
        return batch._replace(x=(batch.x - 0.5) / 0.25)

    method = Method(training.adversarial(attack), optim.sgd(0.1))
    method = method._replace(augment=normalised) if how == "augment" else method
    trainer, state = start(method, Plain(), options={"stacked": how == "stacked"})
    step, given = (
        trainer.step,
        (state, tiny.batch() if how == "augment" else normalised(tiny.batch())),
    )
    if how == "compiled whole":
        step = torch.compile(step, fullgraph=True, backend="eager")
    if how in ("later step", "compiled whole"):
        step(state, tiny.batch())
    with pytest.raises((InputError, RuntimeError), match="Normalise inside"):
        step(*(tree.stack([given, given]) if how == "stacked" else given))


def test_images_outside_the_unit_box_suit_another_box_or_no_attack():
    batch = tiny.batch()._replace(x=2 * tiny.batch().x - 1)
    attack = attacks.pgd(attacks.linf(0.1, box=(-1, 1)), steps=1)
    for objective in (training.standard(), training.adversarial(attack)):
        trainer, state = start(Method(objective, optim.sgd(0.1)))
        assert trainer.step(state, batch)[1]["loss"].isfinite()


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32])
@pytest.mark.parametrize("name", ["adversarial", "trades", "mart", "smoothed bce"])
def test_labels_in_a_column_are_labels(dtype, name):
    attack = attacks.pgd(LINF, steps=1)
    if name == "smoothed bce":
        objective = training.standard(criterion=training.binary_cross_entropy(), smoothing=0.1)
    else:
        objective = getattr(training, name)(attack)
    trainer, state = start(Method(objective, optim.sgd(0.1)))
    x, y = tiny.batch()[:2]
    found = trainer.step(state, Batch(x, y[:, None].to(dtype)))
    assert_close(found, trainer.step(state, Batch(x, y)), 0)


@pytest.mark.parametrize("kind", [Plain, oddities.Squeezed], ids=name_of)
@pytest.mark.parametrize("checked", [False, True])
def test_one_logit_trains_as_a_sigmoid(kind, checked):
    def batch(i):
        return Batch(tiny.batch(i).x, tiny.batch(i).y % 2)

    def loss(logits, y):
        return F.binary_cross_entropy_with_logits(logits[:, 0], y.float())

    model = models.check_model(kind(1), batch(0).x).model if checked else models.functional(kind(1))
    trainer = make_trainer(model, FGSM)
    state = trainer.init(random.key(0))
    for i in range(3):
        state, _ = trainer.step(state, batch(i))
    assert_close(weights(state), by_torch(Plain(1), 3, loss, batch))


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"attack_precision": "bfloat16"}])
def test_a_float32_island_stays_in_float32(options):
    module, seen = oddities.Island(), set()
    module.head.register_forward_hook(lambda m, i, output: seen.add(output.dtype))
    trainer, state = start(FGSM, module, **options)
    assert_close(weights(trainer.step(state, tiny.batch())[0]), by_torch(Plain(), 1), 2e-2)
    assert seen == {torch.float32}


def test_a_seed_in_place_of_a_key_gets_a_message():
    trainer = make_trainer(models.functional(Plain(dropout=0.5)), FGSM, Execution())
    params, buffers, apply = models.functional(Plain(dropout=0.5))
    calls = [
        lambda: trainer.init(0),
        lambda: apply(params, buffers, tiny.batch().x, train=True, key=0),
        lambda: random.split(0),
        lambda: random.normal(torch.Generator(), (2,)),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=r"random\.key\(seed\)"):
            call()


def test_a_step_keeps_the_strides_of_kernels_with_an_axis_of_one():
    net = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 5))
    trainer, state = start(net=net, channels_last=True)
    strides = tree.map(lambda t: str(t.stride()), state)
    assert tree.map(lambda t: str(t.stride()), run(trainer.step, state, 2)[0]) == strides
