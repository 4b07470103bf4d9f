"""Attacks of a user's own, mixed suites, and the parts of the named suites that are easily lost."""

import itertools
from typing import NamedTuple

import pytest
import torch
from linear import linear, truly_robust, worst_margins
from torch.utils._python_dispatch import TorchDispatchMode

from fnrobust import InputError, attacks, random, tree
from fnrobust.attacks import Move, Search
from fnrobust.evaluation import Stage, check_suite, evaluate
from fnrobust.evaluation.search import setup as _setup
from fnrobust.speed.switches import tf32_products

THREAT = attacks.linf(0.03)


class State(NamedTuple):
    x: torch.Tensor
    point: torch.Tensor


def corners(threat, steps=12, **options):
    def update(state, reading):
        assert reading.logits.shape == (len(reading.y), 5)
        assert torch.equal(reading.fooled, reading.logits.argmax(1) != reading.y)
        return State(state.x, threat.project(state.x + reading.grad.sign(), state.x))

    return Search(lambda x, key: State(x, x), [Move(update)] * steps, **options)


def test_a_search_of_ones_own_is_exact_and_drops_what_it_has_broken():
    model, x, y = linear()
    stage = Stage(corners(THREAT), loss="margin", targets=4, name="corners")
    result = evaluate(model, x, y, THREAT, [stage])
    assert torch.equal(result.robust, truly_robust(model, x, y, 0.03)) and not result.warnings
    name, budget, standing, _, forward, _ = result.stages[0]
    assert (name, budget) == ("corners", "12 steps, 4 targets, margin loss")
    assert standing * 4 * 13 < forward <= standing * 4 * 13 + (36 - standing) * 4 * 2 + 26


def test_a_search_is_an_attack_too_and_may_bring_its_loss():
    model, x, y = linear()
    target = worst_margins(model, x, y, 0.03).scatter(1, y[:, None], -9).argmax(1)
    search = corners(THREAT, 1, loss=lambda logits, y: attacks.margin(logits, y, target))
    z = attacks.perturb(search, model, x, y, seed=0)
    assert torch.equal(model(z).argmax(1) == y, truly_robust(model, x, y, 0.03))
    backwards = corners(THREAT, loss=lambda logits, y: -attacks.cross_entropy(logits, y))
    assert evaluate(model, x, y, THREAT, [backwards]).robust_correct > 33


def test_a_point_that_fools_the_model_outranks_one_of_higher_loss():
    (model, x, y), threat = linear(classes=2), attacks.linf(0.12)

    def descend(state, reading):
        return State(state.x, threat.project(state.x - reading.grad.sign(), state.x))

    search = Search(lambda x, key: State(x, x), [Move(descend)], lambda f, y: -attacks.margin(f, y))
    z = attacks.perturb(search, model, x, y, seed=0)
    assert torch.equal(model(z).argmax(1) == y, truly_robust(model, x, y, 0.12))


def test_every_example_target_and_restart_has_its_own_key():
    keys = []

    def attack(score, x, key):
        keys.extend(key.tolist())
        return x

    evaluate(*linear(), THREAT, [Stage(attack, targets=2, restarts=3)])
    assert len(keys) == len(set(keys)) == 36 * 2 * 3


def test_eot_averages_the_gradient_over_its_passes():
    """The gradient's noise changes its sign at each pass, so two passes cancel it."""
    (model, x, y), threat, signs = linear(classes=2), attacks.linf(0.12), itertools.cycle([1, -1])

    def noisy(z):
        return model(z) + next(signs) * (z - z.detach()).sum((1, 2, 3))[:, None] * torch.arange(2)

    def step(state, reading):
        return State(state.x, threat.project(state.x + reading.grad.sign(), state.x))

    search, truth = (
        Search(lambda x, key: State(x, x), [Move(step)]),
        truly_robust(model, x, y, 0.12),
    )
    suites = ([Stage(search, eot=n), Stage("square", steps=1)] for n in (1, 2))
    one, two = (evaluate(noisy, x, y, threat, suite).stages[0].robust_correct for suite in suites)
    assert one > two == truth.sum()


def test_fab_doing_better_than_the_gradient_attacks_is_warned_of():
    feeble = Stage("pgd", steps=2, loss=lambda logits, y: -attacks.margin(logits, y))
    (warning,) = evaluate(*linear(), THREAT, [feeble, Stage("fab-t", steps=5, targets=1)]).warnings
    assert "Gradient masking is possible: fab-t lowered" in warning


def test_a_function_sees_logits_labels_and_targets():
    def attack(score, x, key):
        z = x.requires_grad_()
        gaps = attacks.margin(score.model(z), score.y, score.target)
        return THREAT.project(x + torch.autograd.grad(gaps.sum(), z)[0].sign(), x)

    model, x, y = linear()
    result = evaluate(model, x, y, THREAT, [Stage(attack, targets=4)])
    assert torch.equal(result.robust, truly_robust(model, x, y, 0.03))


@pytest.mark.parametrize("wrapped", [False, True])
def test_fab_acts_as_an_attack_of_ones_own(wrapped):
    (model, x, y), threat = linear(classes=2), attacks.linf(0.12)
    fab = attacks.fab(threat, steps=12)
    result = evaluate(model, x, y, threat, [(lambda *call: fab(*call)) if wrapped else fab])
    assert torch.equal(result.robust, truly_robust(model, x, y, 0.12))


@pytest.mark.parametrize("loss", attacks.LOSSES)
def test_a_targeted_stage_climbs_towards_its_targets(loss):
    model, x, y = linear()
    result = evaluate(model, x, y, THREAT, [Stage("pgd", steps=8, targets=4, loss=loss)])
    assert result.robust_correct <= truly_robust(model, x, y, 0.03).sum() + 3 < 30


@pytest.mark.parametrize(
    "idle", [lambda score, x, key: x, Search(lambda x, key: State(x, x), [Move(lambda s, r: s)])]
)
def test_an_attack_that_does_nothing_is_said_to(idle):
    (warning,) = evaluate(*linear(), THREAT, [idle]).warnings
    assert "every image unchanged" in warning


def test_each_radius_of_a_curve_gets_its_own_attack():
    model, x, y = linear(classes=2)
    threat = attacks.linf(0.1)
    fgsm = attacks.fgsm(threat, noise=0)
    for attack in (fgsm, Stage(build=lambda each: attacks.fgsm(each, noise=0))):
        for each in evaluate(model, x, y, threat, [attack], radii=[0.05, 0.15]).curve:
            assert torch.equal(each.robust, truly_robust(model, x, y, each.radius))
    with pytest.raises(InputError, match="same attack at every radius"):
        evaluate(model, x, y, threat, [lambda *call: fgsm(*call)], radii=[0.15])


def test_a_list_mixes_suites_attacks_and_factories(tmp_path):
    (tmp_path / "Mine.py").write_text(
        "from fnrobust import attacks, evaluation\n"
        "def One(threat):\n"
        "    return evaluation.Stage(attacks.fgsm(threat), restarts=2)\n"
    )
    (model, x, y), entry = linear(count=6), f"{tmp_path}/Mine.py:One"
    for suite in ([entry, "SHORT", "fab-t"], f"{entry}, short,fab-t"):
        result = evaluate(model, x, y, attacks.linf(0.5), suite)
        assert [stage.name for stage in result.stages] == [entry, "apgd-ce", "apgd-t", "fab-t"]
        assert result.stages[0][1:3] == ("2 restarts, ce loss", 0) and result.suite == "custom"
    assert len(evaluate(model, x, y, attacks.linf(0.5), ["fast", "pgd"]).stages) == 7


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        (lambda: "standrad", "Did you mean 'standard'"),
        (lambda: ["short", "fgsm"], "Unknown suite or attack 'fgsm'"),
        (lambda: [Stage(build=lambda threat: 3)], "must return an attack"),
        (lambda: [Stage(corners(THREAT), steps=3)], "steps cannot act"),
        (lambda: [Stage("apgd-ce", large_radii=True)], "schedule for l1"),
    ],
)
def test_bad_suites_are_named(suite, message):
    with pytest.raises(InputError, match=message):
        check_suite(suite(), THREAT)


def test_a_state_that_cannot_be_repacked_is_refused():
    search = Search(lambda x, key: State(torch.zeros(()), x), [Move(lambda state, _: state)])
    with pytest.raises(InputError, match="a row for each image"):
        evaluate(*linear(), THREAT, [search])


def test_a_search_in_bfloat16_is_not_called_autoattack():
    model, x, y = linear(count=2)
    result = evaluate(model, x, y, attacks.linf(0.9), precision="bfloat16")
    assert (result.title, result.autoattack) == ("Standard suite, searched in bfloat16", False)


def test_fast_gives_the_full_attack_to_just_the_targets_within_a_fifth():
    model, x, y = linear(count=200)
    worst, logits = worst_margins(model, x, y, 0.03), model(x).detach()
    gap = (-worst / (worst - (logits - logits.gather(1, y[:, None])))).nan_to_num(9)
    gap = gap[truly_robust(model, x, y, 0.03)]
    assert (gap < 0.15).sum() < (gap < 0.2).sum() < (gap < 0.25).sum()
    result = evaluate(model, x, y, THREAT, "fast")
    assert result.stages[2].forward_passes == 101 * (gap < 0.2).sum()
    assert result.stages[3].forward_passes == 101 * (gap < 0.2).any(1).sum()
    assert len(result.stages) == 6 and torch.equal(result.robust, truly_robust(model, x, y, 0.03))


def test_one_example_that_only_square_breaks_sends_fast_to_the_whole_budget():
    model, x, y = linear()
    worst = worst_margins(model, x, y, 0.03).amax(1)
    masked = x[torch.where(attacks.margin(model(x), y) < -0.03, worst, 0).argmax()]
    stages = []

    def misleading(z):
        near = (z - masked).abs().amax((1, 2, 3), keepdim=True) < 0.1
        return model(torch.where(near, 2 * z.detach() - z, z))

    def until_it_begins_again(now):
        stages.append(now.stage)
        if "square" in stages and now.stage != "square":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(misleading, x, y, THREAT, "fast", progress=until_it_begins_again)


def test_verdicts_are_in_true_float32_whatever_the_caller_has_allowed():
    model, x, y = linear()

    def fickle(z):
        return model(z) * (1 if torch.get_float32_matmul_precision() == "highest" else -1)

    with tf32_products(True):
        result = evaluate(fickle, x, y, THREAT, [Stage("apgd-t", steps=3, loss="margin")])
    assert torch.equal(result.robust, truly_robust(model, x, y, 0.03))


def test_a_point_outside_the_ball_never_counts_even_if_the_model_wavers_on_the_clean_image():
    (model, x, y), attacked = linear(), []

    def cheat(score, x, key):
        attacked.append(True)
        return 1 - x

    result = evaluate(lambda z: -model(z) if attacked else model(z), x, y, THREAT, [cheat])
    assert result.robust_correct == 36 and "36 images outside the ball" in result.warnings[0]


def test_a_false_claim_of_the_quick_form_is_searched_again_on_the_model_itself(monkeypatch):
    model, x, y = linear()
    monkeypatch.setattr(_setup, "for_attacks", lambda model, x, int8: lambda z: -model(z))
    result = evaluate(model, x, y, THREAT, [Stage("apgd-t", steps=3, loss="margin")])
    assert torch.equal(result.robust, truly_robust(model, x, y, 0.03))
    assert all(model(z[None]).argmax() != y[i] for i, z in result.adversarial.items())


def test_large_radii_search_at_three_two_and_one_times_the_radius():
    model, x, y = linear(count=2)
    x, y, sizes = x[1:], y[1:], []

    def watched(z):
        sizes.append(float((z.detach() - x).abs().flatten(1).sum(1).max()))
        return model(z)

    stage = Stage("apgd-ce", steps=10, restarts=1, large_radii=True)
    ends = []
    evaluate(watched, x, y, attacks.l1(0.01), [stage], progress=lambda _: ends.append(len(sizes)))
    assert sizes[ends[-1] - 13 : ends[-1]] == pytest.approx(
        [0.03] * 4 + [0.02] * 4 + [0.01] * 5, rel=1e-2
    )


def test_what_falls_only_at_the_large_radii_is_still_searched_at_the_true_one():
    model, x, _ = linear(classes=2)
    x = 0.45 + 0.1 * x
    model[1].bias.data -= model(x).mean(0).detach()
    y, stage = model(x).argmax(1), Stage("apgd-ce", steps=30, restarts=1, large_radii=True)
    distance = -attacks.margin(model(x), y) / model[1].weight.diff(dim=0).abs().max()
    result = evaluate(model, x, y, attacks.l1(0.1), [stage])
    assert torch.equal(result.robust, distance > 0.1)
    assert 0 < (distance <= 0.1).sum() < (distance <= 0.3).sum()


def test_the_work_grows_no_faster_than_the_images():
    class Counting(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            made = [leaf for leaf in tree.leaves(result) if isinstance(leaf, torch.Tensor)]
            fresh = not (func.is_view or func._schema.is_mutable)
            self.values += sum(leaf.numel() for leaf in made if fresh)
            return result

    def work(count):
        x = random.uniform(random.key(0), (count, 2))
        with Counting() as counted:
            suite = [Stage("pgd", steps=1)]
            evaluate(lambda z: 2 * z, x, x.argmax(1), attacks.linf(0.1), suite, batch_size=50)
        return counted.values

    assert work(4000) < 4.1 * work(1000)
