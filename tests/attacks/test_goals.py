"""Goals on linear models, where what an attacker can reach has a closed form."""

from typing import NamedTuple

import pytest
import torch
from linear import extremes, linear, spread_out, truly_robust

from fnrobust import attacks, goals, threats
from fnrobust.errors import InputError
from fnrobust.evaluation import Stage, evaluate

EPS = 0.05
SMALL = 0.028  # No example breaks just within it, where FAB, which overshoots, would miss.


class Overshoots(goals.Goal):
    """Regression: the first output exceeds its label."""

    def margin(self, outputs, y):
        return outputs[:, 0] - y


class FlipsALabel(goals.Goal):
    """Multi-label: any output has the wrong sign. Each label is a target."""

    def margins(self, outputs, y):
        return outputs * (1 - 2 * y)

    def margin(self, outputs, y, target=None):
        margins = self.margins(outputs, y)
        return margins.amax(1) if target is None else margins.gather(1, target[:, None])[:, 0]

    def targets(self, outputs, y):
        return self.margins(outputs, y).argsort(dim=1, descending=True)


def regression():
    model, x, _ = linear(count=12)
    y = model(x)[:, 0].detach() + torch.linspace(-0.02, 0.3, len(x))
    return Overshoots(), model, x, y, extremes(model, x, EPS)[1][:, 0] <= y


def multi_label():
    model, x, _ = linear(classes=3, count=24)
    y = (model(x) > 0).float()
    lowest, highest = extremes(model, x, SMALL)
    return FlipsALabel(), model, x, y, ((lowest > 0) | (highest <= 0)).all(1)


def test_misclassification_ranks_the_wrong_classes_and_counts_nan_as_broken():
    logits, y = torch.tensor([[1.0, 3, 2], [1, 3, 2], [torch.nan, 0, 0]]), torch.tensor([1, 2, 0])
    goal = goals.MISCLASSIFICATION
    assert goal.targets(logits[:2], y[:2]).tolist() == [[2, 0], [1, 0]]
    assert goal.broken(logits, y).tolist() == [False, True, True]
    assert Overshoots().broken(logits, torch.tensor([1.0, 0, 0])).tolist() == [False, True, True]


@pytest.mark.parametrize(
    "build",
    [
        lambda threat: attacks.pgd(threat, steps=4, step_size=EPS),
        lambda threat: attacks.apgd(threat, steps=3),
        lambda threat: attacks.fab(threat, steps=20),
        lambda threat: attacks.anneal(threat, steps=30),
    ],
)
def test_perturb_reaches_a_goal_wherever_it_can_be_reached(build):
    goal, model, x, y, robust = regression()
    z = attacks.perturb(build(attacks.linf(EPS)), model, x, y, seed=0, goal=goal)
    assert torch.equal(~goal.broken(model(z), y), robust) and 0 < robust.sum() < len(x) - 2


@pytest.mark.parametrize("suite", ["pgd", "fast", "strong", "fab", "anneal"])
@pytest.mark.parametrize(("case", "eps"), [(regression, EPS), (multi_label, SMALL)])
def test_a_suite_gives_the_closed_form_of_a_goal(case, eps, suite):
    goal, model, x, y, robust = case()
    budget = 0.05 if suite == "strong" else 1
    suite = [Stage(suite, steps=30, restarts=1)] if suite in ("fab", "anneal") else suite
    result = evaluate(model, x, y, attacks.linf(eps), suite, goal=goal, budget=budget)
    assert torch.equal(result.robust, robust) and 0 < robust.sum() < len(x)


def test_minimum_radii_of_a_goal_are_where_its_margin_reaches_zero():
    goal, model, x, y, _ = regression()
    result = evaluate(model, x, y, attacks.linf(EPS), "clean", goal=goal, minimum=True, budget=0.5)
    for image, label, radius in zip(x, y, result.minimum_radii.tolist(), strict=True):
        assert extremes(model, image[None], radius)[1][0, 0] >= label
        assert radius == 0 or extremes(model, image[None], 0.98 * radius)[1][0, 0] < label


def test_a_stage_that_a_goal_cannot_serve_climbs_the_margin_and_says_so():
    goal, model, x, y, robust = regression()
    result = evaluate(model, x, y, attacks.linf(EPS), [Stage("apgd-t", steps=3)], goal=goal)
    assert torch.equal(result.robust, robust)
    assert result.stages[0].budget == "3 steps, margin loss"
    assert "has no dlr loss" in str(result.warnings) and "has no targets" in str(result.warnings)
    needs_target = Stage("apgd-t", loss=lambda outputs, y, target: outputs[:, 0])
    with pytest.raises(InputError, match="needs a target"):
        evaluate(model, x, y, attacks.linf(EPS), [needs_target], goal=goal)


class OneColumn(threats.Pixels):
    def size(self, delta):
        return (delta != 0).any(1).any(1).sum(1).to(delta.dtype)

    def best_positions(self, worth):
        columns = torch.arange(worth.shape[3])
        return (columns == worth.sum(2, keepdim=True).argmax(3, keepdim=True)).expand_as(worth)


def test_a_users_threat_model_that_chooses_positions_gets_the_greedy_suite(monkeypatch):
    monkeypatch.setattr("fnrobust.evaluation.suites.follow_up.PIXEL_QUERIES", 5)
    model, x, y = spread_out(count=12)
    result = evaluate(model, x, y, OneColumn(1), "short")
    by_column = [truly_robust(model, x, y, (torch.arange(8) == i).double()) for i in range(8)]
    assert [stage.name for stage in result.stages] == ["greedy", "greedy", "square"]
    assert torch.equal(result.robust, torch.stack(by_column).all(0))
    assert 0 < result.robust_correct < len(x)


class Point(NamedTuple):
    point: torch.Tensor


def test_any_search_may_soften_its_gradient():
    model, x, y = linear()

    def rounded(z):
        return model((z * 1000).round() / 1000)

    def update(state, reading):
        return Point(attacks.linf(EPS).project(x + reading.grad.sign(), x))

    search = attacks.Search(lambda x, key: Point(x), [attacks.Move(update, softening=0.1)])
    assert attacks.softens(search) and not attacks.softens(attacks.pgd(attacks.linf(EPS), steps=1))
    assert torch.equal(search(attacks.ModelScore(rounded, y), x, 0), x)
    expected = attacks.perturb(attacks.fgsm(attacks.linf(EPS), noise=0), model, x, y)
    found = search(attacks.ModelScore(rounded, y, soften=True), x, 0)
    assert (found == expected).float().mean() > 0.99
