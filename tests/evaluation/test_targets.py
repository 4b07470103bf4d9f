"""Targeted goals, multi-label models and regressions, against closed forms on linear models."""

import functools

import numpy as np
import pytest
import torch
from linear import extremes, linear
from scipy.optimize import linprog

from fnrobust import attacks, goals, random
from fnrobust.errors import InputError
from fnrobust.evaluation import Examples, Robustness, Stage, Union, evaluate, measure

TARGET = 2


def radius_to(model, image, target):
    """The least Linf radius at which the target passes every other class: a linear programme."""
    weight, bias = (each.detach().double().numpy() for each in model[1].parameters())
    slopes = np.delete(weight - weight[target], target, 0)
    x = image.flatten().double().numpy()
    leads = slopes @ x + np.delete(bias - bias[target], target)
    identity, ones = np.eye(len(x)), np.ones((len(x), 1))
    rows = [[slopes, np.zeros((len(slopes), 1))], [identity, -ones], [-identity, -ones]]
    return linprog(
        np.r_[np.zeros(len(x)), 1],
        A_ub=np.block(rows),
        b_ub=np.r_[-leads, np.zeros(2 * len(x))],
        bounds=[*zip(-x, 1 - x, strict=True), (0, None)],
    ).fun


@functools.cache
def targeted():
    """Some images are wrong, and one of those is the target already. `eps` lies in a wide gap."""
    model, x, y = linear(count=30)
    x, y = x[y != TARGET], y[y != TARGET]
    radii = torch.tensor([radius_to(model, image, TARGET) for image in x], dtype=torch.float64)
    middle = radii.sort().values[len(x) // 3 : -len(x) // 3]
    gap = int((middle[1:] / middle[:-1]).argmax())
    return model, x, y, radii, float(middle[gap : gap + 2].mean())


@pytest.mark.parametrize("suite", ["pgd", "short", "fast", "strong", "fab"])
def test_targeted_counts_equal_the_closed_form(suite):
    model, x, y, radii, eps = targeted()
    budget = 0.1 if suite == "strong" else 1
    suite = [Stage("fab", restarts=1)] if suite == "fab" else suite
    goal = goals.Targeted(TARGET)
    result = evaluate(model, x, y, attacks.linf(eps), suite, goal=goal, budget=budget)
    correct = model(x).argmax(1) == y
    assert torch.equal(result.broken, radii <= eps) and torch.equal(result.correct, correct)
    assert torch.equal(result.robust, correct & (radii > eps))
    assert result.stages[-1].robust_correct == result.spending[-1][1] == result.robust_correct
    assert (result.predictions[result.broken] == TARGET).all() and not result.warnings
    assert (result.attacked & ~correct).any() and torch.equal(result.labels, y)
    assert result.clean_loss == pytest.approx(torch.nn.functional.cross_entropy(model(x), y).item())


def test_targeted_minimum_radii_equal_the_closed_form():
    model, x, y, radii, eps = targeted()
    goal = goals.Targeted(TARGET)
    result = evaluate(model, x, y, attacks.linf(eps), "clean", goal=goal, minimum=True, budget=0.5)
    assert (result.minimum_radii >= radii - 1e-6).all()
    assert (result.minimum_radii <= 1.03 * radii).all()


def test_a_targeted_union_counts_what_any_member_reached():
    model, x, y, radii, eps = targeted()
    members = {
        name: Robustness(attacks.linf(radius), "pgd", goal=goals.Targeted(TARGET))
        for name, radius in {"small": eps / 4, "large": eps}.items()
    }
    (result,) = measure(model, Examples(x, y), [Union(members)])
    assert torch.equal(result.broken, radii <= eps)
    assert result.stages[-1].robust_correct == result.robust_correct


def test_perturb_reaches_each_images_own_target_wherever_it_can():
    model, x, y, _, eps = targeted()
    target = goals.random_targets(random.key(0), y, 5)
    radii = torch.tensor([radius_to(model, *pair) for pair in zip(x, target, strict=True)])
    attack = attacks.apgd(attacks.linf(eps), steps=50)
    reached = model(attacks.perturb(attack, model, x, y, target=target, seed=0)).argmax(1) == target
    assert reached[radii < 0.97 * eps].all() and not reached[radii > eps].any()
    assert 0 < reached.sum() < len(x)

    step = attacks.fgsm(attacks.linf(eps), noise=0)
    z = attacks.perturb(step, model, x, y, target=TARGET, loss=goals.margin)
    slope = (model[1].weight[TARGET] - model[1].weight[y]).view_as(x)
    assert torch.allclose(z, (x + eps * slope.sign()).clamp(0, 1))


def test_a_target_that_cannot_be_is_refused():
    model, x, y = linear()
    attack = attacks.pgd(attacks.linf(0.1), steps=1)
    for target, message in [(5, "no class 5"), (-1, "no class -1"), ([1, 2], "one for each")]:
        with pytest.raises(InputError, match=message):
            attacks.perturb(attack, model, x, y, target=target)
    with pytest.raises(InputError, match="whose class is their target"):
        evaluate(model, x, y, attacks.linf(0.1), "pgd", goal=goals.Targeted(int(y[1])))


@pytest.mark.parametrize(("labels", "squashed"), [(1, False), (4, False), (4, True)])
def test_a_multi_label_model_stands_where_no_label_can_flip(labels, squashed):
    model, x, _ = linear(classes=labels, count=24)
    boundary = torch.tensor(0.45).logit()
    lowest, highest = extremes(model, x, 0.02)
    given = torch.nn.Sequential(model, torch.nn.Sigmoid()) if squashed else model
    y, goal = model(x) > boundary, goals.MultiLabel(0.45)
    result = evaluate(given, x, y, attacks.linf(0.02), "short", goal=goal)
    assert torch.equal(result.robust, ((lowest > boundary) | (highest <= boundary)).all(1))
    assert 0 < result.robust_correct < result.clean_correct == len(x) and not result.warnings


@pytest.mark.parametrize(
    ("outputs", "last"), [(1, torch.sigmoid), (2, torch.sigmoid), (2, torch.neg)]
)
def test_a_regression_stands_where_no_output_can_leave_its_tolerance(outputs, last):
    model, x, _ = linear(classes=outputs, count=24)
    tolerance = 0.03 if last is torch.sigmoid else 0.12
    noise = random.uniform(random.key(4), (len(x), outputs), -1.1, 1.1)
    y = last(model(x)).detach() + tolerance * noise
    errors = torch.stack([(last(end) - y).abs() for end in extremes(model, x, 0.01)]).amax((0, 2))
    goal = goals.Regression(tolerance)
    result = evaluate(
        lambda z: last(model(z)), x, y.squeeze(1), attacks.linf(0.01), "short", goal=goal
    )
    assert torch.equal(result.robust, errors <= tolerance) and not result.warnings
    assert 0 < result.robust_correct < result.clean_correct < len(x)


def test_labels_that_do_not_fit_the_outputs_are_refused():
    model, x, y = linear(classes=2)
    cases = [
        (model, y, goals.Regression(1), "2 outputs, but each image has 1 label"),
        (model, torch.ones(len(x), 3), goals.MultiLabel(), "2 outputs, but each image has 3"),
        (model, torch.full((len(x), 2), 0.5), goals.MultiLabel(), "one label is 0.5"),
        (lambda z: model(z + torch.rand_like(z)), model(x), goals.Regression(1), "randomised"),
    ]
    for given, labels, goal, message in cases:
        with pytest.raises(InputError, match=message):
            evaluate(given, x, labels, attacks.linf(0.01), "pgd", goal=goal)
