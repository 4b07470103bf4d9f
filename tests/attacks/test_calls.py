"""Calls that would give a wrong figure in silence are refused, or give the right one."""

import pytest
import tiny
import torch
from linear import linear, truly_robust
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fnrobust import InputError, attacks, random
from fnrobust.attacks import ModelScore, apgd, best_of, fab, fgsm, linf, perturb, pgd, square

EPS = 0.12
ATTACKS = {
    "fgsm": lambda threat: fgsm(threat, noise=0),
    "pgd": lambda threat: pgd(threat, steps=4, step_size=EPS),
    "apgd": lambda threat: apgd(threat, steps=2),
    "fab": lambda threat: fab(threat, steps=12),
    "square": lambda threat: square(threat, queries=20),
    "restarts": lambda threat: best_of(fgsm(threat, step_size=2 * EPS), restarts=2),
}
every_attack = pytest.mark.parametrize("name", ATTACKS)


def standing(model, z, y):
    return model(z).argmax(1) == y


@every_attack
def test_the_calls_of_other_libraries_show_the_right_one(name):
    (model, x, y), attack = linear(), ATTACKS[name](linf(EPS))
    calls = (model, x, y), (lambda z: model(z), x, y), (model, x, y[:, None]), (x, y)
    for arguments in (*calls, (lambda z: model(z)[:, 0], x, y.float())):
        with pytest.raises(TypeError, match=r"attacks\.perturb\(attack, model, x, y\)"):
            attack(*arguments)
    with pytest.raises(TypeError, match="built from a threat model"):
        ATTACKS[name](model)


@every_attack
def test_one_score_for_the_whole_batch_is_refused_unless_only_its_gradient_counts(name):
    (model, x, y), attack = linear(), ATTACKS[name](linf(EPS))
    if name in ("fgsm", "pgd"):
        expected = attack(lambda z: F.cross_entropy(model(z), y, reduction="none"), x, 0)
        assert torch.equal(attack(lambda z: F.cross_entropy(model(z), y), x, 0), expected)
    else:
        with pytest.raises(InputError, match="each of the 40 images"):
            attack(lambda z: F.cross_entropy(model(z), y), x, 0)


@every_attack
def test_normalised_images_are_refused_and_rounding_is_not(name):
    (model, x, y), attack = linear(), ATTACKS[name](linf(EPS))
    for key in (0, random.split(random.key(0), len(x))):
        with pytest.raises(InputError, match="range from -2 to 2"):
            attack(ModelScore(model, y), 4 * x - 2, key)
    z = attack(ModelScore(model, y), x - 3e-8, 0)
    assert standing(model, z, y).sum() < standing(model, x, y).sum()


@pytest.mark.parametrize("name", [name for name in ATTACKS if name != "square"])
def test_perturb_reaches_the_closed_form(name):
    model, x, y = linear(classes=2)
    z = perturb(ATTACKS[name](linf(EPS)), model, x, y, seed=0)
    assert torch.equal(standing(model, z, y), truly_robust(model, x, y, EPS))
    assert 0 < standing(model, z, y).sum() < 36 and (z - x).abs().max() <= EPS + 1e-6


@every_attack
def test_inference_mode_changes_nothing(name):
    attack = ATTACKS[name](linf(EPS))

    def both(model, x, y):
        def score(z):
            logits = model(z)
            return logits.max(1).values - logits.gather(1, y[:, None])[:, 0] + logits[:, 0]

        return attack(score, x, random.key(0)), perturb(attack, model, x, y, seed=0)

    expected = both(*linear())
    with torch.inference_mode():
        found = both(*linear())
    torch.testing.assert_close(found, expected)
    assert not torch.equal(expected[1], linear()[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in ATTACKS if name != "square"])
def test_a_score_that_is_cut_off_from_the_images_is_warned_of(name):
    (model, x, y), attack = linear(), ATTACKS[name](linf(EPS))
    attack(lambda z: attacks.margin(model(z), y), x, 0)
    with pytest.warns(RuntimeWarning, match="zero at every point"):
        attack(lambda z: attacks.margin(model(z.detach()), y), x, 0)


def test_perturb_leaves_a_training_loop_as_it_was():
    module, (x, y, *_) = tiny.module().train(), tiny.batch()
    attack, generator = pgd(linf(EPS), steps=3), torch.get_rng_state()
    before = {name: t.clone() for name, t in module.state_dict().items()}
    z = perturb(attack, module, x, y, seed=3)
    assert module.training and all(p.grad is None and p.requires_grad for p in module.parameters())
    assert torch.equal(generator, torch.get_rng_state()) and not z.requires_grad
    tiny.assert_close(dict(module.state_dict()), before, 0)
    module.eval()
    assert torch.equal(z, attack(lambda at: F.cross_entropy(module(at), y), x, random.key(3)))
    assert not torch.equal(z, perturb(attack, module, x, y, seed=4))


def test_perturb_takes_any_model_and_refuses_to_do_nothing():
    (model, x, y), attack = linear(), pgd(linf(EPS), steps=4, start="none")
    expected = perturb(attack, model, x, y)
    for form in (
        lambda z: {"logits": model(z)},
        lambda z: checkpoint(model, z, use_reentrant=True),
    ):
        assert torch.equal(perturb(attack, form, x, y), expected)
    with pytest.raises(InputError, match="cannot move"):
        perturb(attack, lambda z: model(z.detach()), x, y)
    blind = ATTACKS["square"](linf(EPS))
    found = perturb(blind, lambda z: model(z.detach()), x, y, seed=0)
    assert torch.equal(found, perturb(blind, model, x, y, seed=0))
    with pytest.raises(InputError, match="has 5 classes"):
        perturb(attack, model, x, y + 1)


@pytest.mark.parametrize("loss", attacks.LOSSES.values())
def test_labels_mean_the_same_in_any_form(loss):
    model, x, y = linear()
    logits = model(x)
    for form in (y[:, None], y.int(), y.float(), y[:, None].float(), F.one_hot(y)):
        torch.testing.assert_close(loss(logits, form), loss(logits, y))
        targets = attacks.random_targets(random.key(0), form, 5)
        assert torch.equal(targets, attacks.random_targets(random.key(0), y, 5))


def test_a_target_is_what_the_losses_rise_towards():
    logits, y, target = torch.tensor([[3.0, 2, 1, 0]]), torch.tensor([0]), torch.tensor([2])
    torch.testing.assert_close(
        attacks.cross_entropy(logits, y, target), -F.cross_entropy(logits, target)[None]
    )
    assert attacks.margin(logits, y, target) == -2
    assert attacks.dlr(logits, y, target) == pytest.approx(-2 / 2.5)


@pytest.mark.parametrize(("norm", "dual"), [(linf, 1), (attacks.l2, 2), (attacks.l1, torch.inf)])
def test_the_finite_part_of_a_gradient_is_followed(norm, dual):
    x, weight = torch.full((2, 6), 0.5), torch.arange(6.0) - 2

    def score(z):
        return z @ weight + torch.where(z[:, 0] > 2, (z[:, 0] - 2).sqrt(), 0)

    with pytest.warns(RuntimeWarning, match="not finite"):
        z = apgd(norm(0.2), steps=10)(score, x, 0)
    torch.testing.assert_close((z - x) @ weight, (0.2 * weight[1:].norm(dual)).expand(2))


@pytest.mark.parametrize("name", ["fgsm", "apgd", "pgd", "restarts"])
def test_a_random_start_moves_off_a_point_with_no_gradient(name):
    threat, x = linf(EPS), torch.full((3, 4), 0.5)
    still = {
        "pgd": pgd(threat, steps=2, start="none"),
        "restarts": best_of(apgd(threat, steps=2), restarts=2),
    }
    attack = still.get(name) or ATTACKS[name](threat)

    def score(z):
        return (z - x).square().sum(1)

    with pytest.warns(RuntimeWarning, match="zero at every point"):
        assert torch.equal(attack(score, x, 0), x)
    z = attacks.with_random_start(attack)(score, x, 0)
    torch.testing.assert_close((z - x).abs(), torch.full_like(x, EPS))


@pytest.mark.parametrize("attack", [fgsm(linf(EPS)), square(linf(EPS), queries=3)])
def test_perturb_with_no_seed_follows_the_global_generator(attack):
    model, x, y = linear()

    def loop(seed):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            return [perturb(attack, model, x, y) for _ in range(2)]

    (first, second), again, other = loop(0), loop(0), loop(1)
    assert not torch.equal(first, second) and not torch.equal(first, other[0])
    assert torch.equal(first, again[0]) and torch.equal(second, again[1])
