import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import assert_close, run, start
from torch import nn

from fnrobust import InputError, attacks, optim, random, training, tree
from fnrobust.training import Batch, Method, Objective

LINF = attacks.linf(0.1)


def test_a_step_is_pure():
    class Jitter(nn.Module):
        def forward(self, x):
            return x + 0.1 * torch.randn_like(x)

    trainer, state = start(net=nn.Sequential(Jitter(), tiny.module()))
    batch = tiny.batch()
    before, generator = tree.map(torch.clone, (state, batch)), torch.get_rng_state()
    first, second = trainer.step(state, batch), trainer.step(state, batch)
    assert_close((state, batch), before, 0)
    assert_close(first, second, 0)
    assert torch.equal(generator, torch.get_rng_state())
    other = trainer.step(state._replace(key=random.key(1)), batch)
    assert other[1]["loss"] != first[1]["loss"]


@pytest.mark.parametrize("steps", [1, 10])
def test_a_step_equals_an_ordinary_loop_on_the_same_adversarial_batch(steps):
    found = []

    def attack(score, x, key):
        found.append(attacks.pgd(LINF, steps=steps)(score, x, key))
        return found[-1]

    net = tiny.module(dropout=0)
    method = Method(training.adversarial(attack, smoothing=0.1), optim.adamw(0.01))
    trainer, state = start(method, net)
    state, metrics = run(trainer.step, state)

    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    for i, x_adv in enumerate(found):
        assert not torch.equal(x_adv, tiny.batch(i).x)
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x_adv), tiny.batch(i).y, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
    assert_close({**state.params, **state.buffers}, dict(net.state_dict()))
    assert metrics["loss"] == pytest.approx(loss.item())


def test_the_attack_sees_the_weights_without_their_noise():
    seen = {}

    def prepare(forward, batch, key):
        seen["attack"] = forward(batch.x)
        return batch

    def loss(forward, batch, key):
        seen["loss"] = forward(batch.x, train=False)
        return F.cross_entropy(seen["loss"], batch.y, reduction="none"), {}

    trainer, state = start(Method(Objective(prepare, loss), optim.sgd(0.0), optim.arwp(0.1)))
    new, _ = trainer.step(state, tiny.batch())
    assert torch.equal(seen["attack"], tiny.module().eval()(tiny.batch().x))
    assert (seen["loss"] - seen["attack"]).abs().max() > 0.01
    assert_close(new.params, state.params, 0)


def test_an_attack_in_training_mode_leaves_the_running_statistics_alone():
    objective = training.adversarial(attacks.pgd(LINF, steps=3), attack_in_training_mode=True)
    trainer, state = start(Method(objective, optim.sgd(0.1)))
    assert trainer.step(state, tiny.batch())[0].buffers["1.num_batches_tracked"] == 1


def test_vmap_matches_a_loop():
    settings = [{"lr": 0.05, "eps": 0.1, "sigma": 0.02}, {"lr": 0.2, "eps": 0.5, "sigma": 0.0}]
    starts = [start(net=tiny.module(i), settings=s) for i, s in enumerate(settings)]
    states, batches = [state for _, state in starts], [tiny.batch(0), tiny.batch(1)]
    trainer, _ = start(options={"stacked": True}, channels_last=True)
    together = trainer.step(tree.stack(states), tree.stack(batches))
    alone = [t.step(state, batch) for (t, state), batch in zip(starts, batches, strict=True)]
    assert_close(together, tree.stack(alone))


def test_accumulation_and_layout_change_only_rounding():
    net = tiny.module(norm=lambda channels: nn.GroupNorm(1, channels))
    results = []
    for options in ({}, {"accumulate": 4}, {"channels_last": True}):
        trainer, state = start(net=net, **options)
        results.append(run(trainer.step, state))
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])
    assert results[2][0].params["0.weight"].is_contiguous(memory_format=torch.channels_last)


def test_each_accumulated_part_updates_the_running_statistics():
    net, (x, y) = tiny.module(dropout=0), tiny.batch()[:2]
    trainer, state = start(Method(training.standard(), optim.sgd(0.5)), net, accumulate=2)
    state, _ = trainer.step(state, Batch(x, y))
    for part in range(2):
        (F.cross_entropy(net(x[part::2]), y[part::2]) / 2).backward()
    torch.optim.SGD(net.parameters(), 0.5).step()
    assert_close({**state.params, **state.buffers}, dict(net.state_dict()))


@pytest.mark.parametrize(
    ("part_size", "least", "parts"), [(2, 1, 4), (5, 1, 2), (64, 1, 1), (4, 4, 4)]
)
def test_a_part_size_sets_how_many_images_batch_norm_sees(part_size, least, parts):
    options = {"sizes": training.Sizes(None, 5, (3, 8, 8), batch_size=8)}
    trainer, state = start(options=options, part_size=part_size, accumulate=least)
    expected = start(accumulate=parts)[0].step(state, tiny.batch())
    assert_close(trainer.step(state, tiny.batch()), expected, 0)
    with pytest.raises(InputError, match="67 examples cannot be cut"):
        start(options={"sizes": options["sizes"]._replace(batch_size=67)}, part_size=64)


def test_every_pass_of_every_step_draws_its_own_dropout():
    seen = []

    def twice(forward, batch, key):
        seen.extend(forward(batch.x, train=True) for _ in range(2))
        return batch

    def loss(forward, batch, key):
        twice(forward, batch, key)
        return seen[-1].sum(1), {}

    trainer, state = start(Method(Objective(twice, loss), optim.sgd(0.0)))
    trainer.step(trainer.step(state, tiny.batch())[0], tiny.batch())
    assert len(seen) == 8 and torch.pdist(torch.stack(seen).flatten(1)).min() > 0.01


def test_a_batch_that_does_not_divide_is_refused():
    trainer, state = start(accumulate=3)
    with pytest.raises(InputError, match="8 cannot be accumulated in 3"):
        trainer.step(state, tiny.batch())


def test_uint8_images_are_scaled():
    trainer, state = start()
    x, y = (tiny.batch().x * 255).to(torch.uint8), tiny.batch().y
    assert_close(trainer.step(state, Batch(x, y)), trainer.step(state, Batch(x / 255, y)), 0)


def test_frozen_parameters_get_no_update_decay_noise_or_state():
    net = tiny.module()
    net[0].requires_grad_(False)
    method = Method(training.standard(), optim.adamw(0.1, weight_decay=0.5), optim.arwp(0.1))
    trainer, state = start(method, net)
    state, _ = run(trainer.step, state)
    assert torch.equal(state.buffers["0.weight"], net[0].weight)
    assert not any("0.weight" in name for name in tree.named((state.optimizer, state.perturbation)))


def test_ema_with_no_decay_is_the_live_model():
    trainer, state = start(Method(training.standard(), optim.sgd(0.1), ema=optim.ema(0.0)))
    state, _ = run(trainer.step, state)
    assert_close(state.ema, (state.params, state.buffers), 0)
    assert state.ema[1]["1.num_batches_tracked"].item() == state.step.item() == 3


def test_the_gradient_hook_sees_the_step_from_zero_and_replaces_the_gradient():
    steps = []

    def hook(grads, state, batch, metrics):
        steps.append(int(state.step))
        return tree.zeros_like(grads)

    trainer, state = start(Method(training.standard(), optim.sgd(0.1), gradient_hook=hook))
    assert_close(run(trainer.step, state)[0].params, state.params, 0)
    assert steps == [0, 1, 2]


def test_mixed_rwp_weights_the_gradients_of_two_batches():
    def after(perturbation, batch):
        method = Method(training.standard(), optim.sgd(1.0), perturbation)
        trainer, state = start(method, tiny.module(dropout=0))
        return trainer.step(state, batch)[0]

    a, b = tiny.batch(0), tiny.batch(1)
    mixed, first, second = after(optim.mixed_rwp(0.0), (a, b)), after(None, a), after(None, b)
    assert_close(mixed.params, tree.scale(tree.add(first.params, second.params), 0.5))
    assert_close(mixed.buffers, first.buffers)
    with pytest.raises(TypeError, match="pair"):
        after(optim.mixed_rwp(0.0), a)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", ["kfac", "ekfac"])
def test_a_preconditioned_step_matches_the_known_answers(network, known, name, accumulate):
    preconditioner = getattr(optim, name)(network.module)
    method = Method(training.standard(), optim.sgd(1.0), preconditioner=preconditioner)
    trainer, state = start(method, network.module, accumulate=accumulate)
    batch = Batch(network.x, network.y)
    new, _ = trainer.step(trainer.refresh(state, batch), batch)
    moved = {k: state.params[k] - new.params[k] for k in state.params}
    assert_close(moved, {k: known("kfac")[f"{name}.{k}"] for k in moved}, 1e-9)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_float32(precision):
    trainer, state = start()
    exact = run(trainer.step, state)[0].params
    trainer, state = start(precision=precision)
    if state.loss_scale:
        state.loss_scale.value.fill_(256)
    rounded = run(trainer.step, state)[0].params
    assert_close(rounded, exact, 3e-3)
    assert not torch.equal(rounded["5.weight"], exact["5.weight"])


def test_float16_skips_a_step_that_overflows_and_grows_the_scale_again():
    trainer, state = start(precision="float16")
    state.loss_scale.value.fill_(2.0**40)
    new, _ = trainer.step(state, tiny.batch())
    assert_close(new[:6], state[:6], 0)
    assert (new.loss_scale.value, new.step) == (2.0**39, 1)

    state.loss_scale.value.fill_(4)
    state.loss_scale.good_steps.fill_(1999)
    assert trainer.step(state, tiny.batch())[0].loss_scale == (8, 0)


def test_float16_attacks_a_model_with_a_large_margin():
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    net[1].load_state_dict(
        {"weight": torch.tensor([[1.0] * 4, [-1.0] * 4]), "bias": torch.tensor([18.0, 0])}
    )
    found = []

    def attack(score, x, key):
        found.append(attacks.fgsm(LINF, noise=0)(score, x, key))
        return found[-1]

    method = Method(training.adversarial(attack), optim.sgd(0.0))
    trainer, state = start(method, copy.deepcopy(net), precision="float16")
    trainer.step(state, Batch(torch.full((2, 1, 2, 2), 0.25), torch.tensor([0, 0])))
    torch.testing.assert_close(found[0], torch.full((2, 1, 2, 2), 0.15))
