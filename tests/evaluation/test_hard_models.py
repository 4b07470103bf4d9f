"""Models that defeat plain attacks get their true count, or are refused."""

import logging

import pytest
import torch
from linear import linear, spread_out, truly_robust, withstands, worst_margins
from torch.nn.functional import one_hot

import fnrobust
from fnrobust import InputError, attacks
from fnrobust.compat import AutoAttack
from fnrobust.evaluation import Stage, evaluate
from fnrobust.evaluation.engine import votes as _votes
from fnrobust.evaluation.inputs.model import inspect_model, wrap_model
from fnrobust.parallel import World
from fnrobust.report import images as _images
from fnrobust.speed.memory import Batching

EPS = 0.03
THREAT, TARGETED = attacks.linf(EPS), Stage("apgd-t", steps=3, loss="margin")
MODEL, X, Y = linear()
MODEL.requires_grad_(False)
TRUTH = truly_robust(MODEL, X, Y, EPS)


@pytest.fixture(autouse=True)
def _short_attacks(monkeypatch):
    monkeypatch.setattr("fnrobust.evaluation.suites.follow_up.PIXEL_QUERIES", 300)
    for name, steps in {"square": 300, "anneal": 20, "apgd-t": 10, "apgd-ce": 10}.items():
        monkeypatch.setitem(attacks.ATTACKS, name, attacks.ATTACKS[name]._replace(steps=steps))
    for name in ("fab-t", "apgd-dlr"):
        monkeypatch.setitem(attacks.ATTACKS, name, attacks.ATTACKS[name]._replace(steps=5))


def nearly_true(result):
    """So short a random search may miss the hardest examples."""
    return result.robust[TRUTH].all() and result.robust_correct <= TRUTH.sum() + 2 < 30


def in_numpy(z):
    return MODEL(torch.from_numpy(z.numpy())).numpy()


def rounded(z):
    return MODEL((z * 255).round() / 255)


def reversed_gradient(z):
    return MODEL(2 * z.detach() - z)


NO_GRADIENT = {
    "numpy": in_numpy,
    "detached": lambda z: MODEL(z.detach()),
    "bytes": lambda z: MODEL((z * 255).byte() / 255),
    "rounded": rounded,
    "integer logits": lambda z: (MODEL(z) * 100).to(torch.int8),
    "zero": lambda z: MODEL(z.detach() + 0 * z),
    "NaN": lambda z: MODEL(z + torch.where(z > 2, (-1 - z).sqrt(), 0)),
}


@pytest.mark.parametrize("form", NO_GRADIENT)
def test_gradient_attacks_alone_refuse_a_model_with_no_gradient(form):
    for suite in ("pgd", "short", "fab-t,apgd-dlr", [attacks.fgsm(THREAT)]):
        with pytest.raises(InputError, match=r"need the model's gradient.*--suite standard"):
            evaluate(NO_GRADIENT[form], X, Y, THREAT, suite)


def test_what_the_refusal_names_gives_the_true_count():
    for suite in ("standard", "square"):
        assert nearly_true(evaluate(in_numpy, X, Y, THREAT, suite))
    with pytest.raises(InputError, match=r"minimum radii.*--radii"):
        evaluate(in_numpy, X, Y, THREAT, minimum=True)
    flat = {"data": (X.flatten(1), Y), "eps": EPS, "suite": "short", "quiet": True}
    with pytest.raises(InputError, match="--transfer-from"):  # Square needs images.
        fnrobust.evaluate(in_numpy, **flat)
    assert fnrobust.evaluate(in_numpy, transfer_from=MODEL, **flat).robust_correct == TRUTH.sum()
    assert evaluate(in_numpy, X, Y, attacks.linf(0), "pgd").robust_correct == 36


def test_a_constant_model_is_not_refused():
    result = evaluate(lambda z: torch.zeros(len(z), 5), X, Y, THREAT, "fast")
    assert result.robust_correct == (Y == 0).sum() > 0


LABELS = {
    "one-hot": lambda z: one_hot(MODEL(z).argmax(1), 5).float(),
    "booleans": lambda z: MODEL(z) == MODEL(z).amax(1, keepdim=True),
    "smoothed": lambda z: 9.0 * one_hot(MODEL(z).argmax(1), 5) - 1,
    "numbers": lambda z: MODEL(z).argmax(1),
    "a column of floats": lambda z: MODEL(z).argmax(1, keepdim=True).float().numpy(),
}


@pytest.mark.parametrize("form", LABELS)
def test_attacks_that_need_scores_refuse_labels_alone(form):
    with pytest.raises(InputError, match="labels alone"):
        fnrobust.evaluate(LABELS[form], (X, Y), eps=EPS, suite="short")
    with pytest.raises(InputError, match="labels alone"):
        AutoAttack(LABELS[form], eps=EPS, version="rand").run_standard_evaluation(X, Y)


RECOVERED = {
    "softmax": lambda f: (30 * f).softmax(1),
    "percentages": lambda f: 100 * (30 * f).softmax(1),
    "sigmoid": lambda f: (10 * f).sigmoid(),
    "log-softmax": lambda f: (1000 * f).log_softmax(1),
    "huge": lambda f: 1e6 * f,
    "small": lambda f: 0.5 + f / 9,
}


@pytest.mark.parametrize("form", RECOVERED)
def test_squashed_and_huge_logits_give_the_count_of_the_logits(form):
    result = evaluate(lambda z: RECOVERED[form](MODEL(z)), X, Y, THREAT, "short")
    assert torch.equal(result.robust, TRUTH) and not result.warnings


def test_a_saturated_cross_entropy_is_followed_by_the_margin():
    result = evaluate(lambda z: 1e6 * MODEL(z), X, Y, THREAT, "pgd")
    assert torch.equal(result.robust, TRUTH) and result.title == "PGD-50, then APGD-T"
    assert evaluate(MODEL, X, Y, THREAT, "pgd").title == "PGD-50"


SATURATED = {
    "softmax": lambda f: (300 * f).softmax(1),
    "sigmoid": lambda f: (100 * f).sigmoid(),
    "tanh": lambda f: (100 * f).tanh(),
    "log of a softmax": lambda f: (1000 * f).softmax(1).log(),
    "with a floor": lambda f: ((300 * f).softmax(1) + 1e-12).log(),
    "one probability": lambda f: f[:, 0].sigmoid(),
}


@pytest.mark.parametrize("form", SATURATED)
def test_outputs_that_hide_the_logits_are_refused(form):
    with pytest.raises(InputError, match=r"return (its|the|that) logit"):
        evaluate(lambda z: SATURATED[form](MODEL(z)), X, Y, THREAT)


def test_masked_gradients_bring_the_attacks_that_see_through_them():
    result = evaluate(reversed_gradient, X, Y, THREAT, "pgd")
    assert nearly_true(result) and result.title == "PGD-50, then Annealing and Square"
    result = evaluate(rounded, X, Y, THREAT)
    assert result.title == "AutoAttack (standard), then Annealing" and not result.autoattack
    assert "Gradient masking" in result.warnings[0] and evaluate(MODEL, X, Y, THREAT).autoattack


def test_only_the_examples_with_no_gradient_get_square():
    hidden = X[((MODEL(X).argmax(1) == Y) & ~TRUTH).nonzero()[0]]

    def model(z):
        near = (z - hidden).abs().amax((1, 2, 3), keepdim=True) < 0.1
        return MODEL(torch.where(near, z.detach(), z))

    result = evaluate(model, X, Y, THREAT, TARGETED)
    assert torch.equal(result.robust, TRUTH) and "on 1 example;" in result.stages[1].budget


def test_a_few_pixels_are_never_left_to_gradients_alone():
    model, x, y = spread_out(count=10)
    result = evaluate(model, x, y, attacks.l0(2), Stage("pgd", steps=1, loss="margin"))
    assert [stage.name for stage in result.stages] == ["pgd", "square"]
    assert torch.equal(result.robust, withstands(model, x, y, "l0", 2))


def test_minimum_radii_are_not_misled_by_a_ripple():
    def rippled(z):
        return MODEL(z + 0.002 * torch.sin(3000 * z))

    result = evaluate(rippled, X, Y, THREAT, "clean", minimum=True)
    for eps in (0.01, 0.03, 0.05):  # The ripple moves no pixel further than 0.002.
        standing = result.minimum_radii > eps
        assert (standing <= truly_robust(MODEL, X, Y, 0.9 * eps - 0.002)).all()
        assert (standing >= truly_robust(MODEL, X, Y, eps + 0.002)).all()


def balanced(count):
    """Two classes. With symmetric noise, the majority vote is then the plain model's class."""
    model, x, _ = linear(2, count)
    model[1].bias.data -= model(x).mean(0).detach()
    return model.requires_grad_(False), x, model(x).argmax(1)


@pytest.mark.parametrize(("sigma", "suite"), [(0.03, "rand"), (0.1, "standard"), (0.5, "short")])
def test_a_noisy_model_gets_the_count_of_its_majority_vote(sigma, suite):
    model, x, y = balanced(30)
    truth, worst = truly_robust(model, x, y, EPS), worst_margins(model, x, y, EPS).amax(1)
    clear = worst > 0.05 * sigma * model[1].weight.diff(dim=0).norm()
    result = evaluate(lambda z: model(z + sigma * torch.randn_like(z)), x, y, THREAT, suite)
    assert result.robust[truth].all() and not result.robust[clear].any() and clear.sum() > 5
    assert "error rate of 0.1%" in result.warnings[-1]
    assert ("adapted to a randomised model" in result.title) == (suite != "rand")


@pytest.mark.parametrize("shared", [False, True])
def test_a_class_that_wins_just_over_half_the_votes_is_never_outvoted(shared):
    """One draw for a whole batch is one vote, however many copies of the image it holds."""

    def coin(z):
        return one_hot((torch.rand(1 if shared else len(z)) < z[:, 0]).long(), 2).float()

    def is_broken(outputs, rows):
        return outputs.argmax(1) != 0

    x = torch.full((4, 1), 0.5)
    model = inspect_model(wrap_model(coin, x), x, 4, flip=False)
    voter = _votes.Voter(model, Batching(256, World()))
    for chance, verdict in ((0.48, False), (0.8, True)):
        for _ in range(5):
            broken, _ = voter.verdicts(torch.full((4, 1), chance), is_broken, _votes.QUICK_VOTES)
            assert (broken == verdict).all()


def test_compare_has_the_default_of_evaluate():
    table = fnrobust.compare([MODEL, rounded], (X, Y), eps=EPS, quiet=True)
    assert table.rows[0]["title"] == "AutoAttack (standard)"
    assert table.rows[0]["robust_accuracy"] == TRUTH.sum().item() / 40
    assert "robust" in table.differences[0]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_x_adv_never_follows_the_callers_later_changes(monkeypatch, tmp_path, flat, large):
    if large:
        monkeypatch.setattr(_images, "_COPIED_BYTES", 0)
        monkeypatch.setattr("fnrobust.data.loading.evaluation._KEPT_BYTES", 0)
    clean = X.flatten(1) if flat else X
    report = fnrobust.evaluate(MODEL, (x := clean.clone(), Y), eps=EPS, suite=TARGETED, quiet=True)
    report.save(tmp_path / "before.npz")
    x.mul_(0.5)
    if large:
        with pytest.raises(InputError, match="have changed since"):
            report.save(tmp_path / "after.npz")
    else:
        assert (report.x_adv - clean).abs().max() <= EPS + 1e-6


@pytest.mark.parametrize("quiet", [False, True])
def test_quiet_prints_nothing(capfd, caplog, quiet):
    def cramped(z):
        if len(z) > 20:
            raise MemoryError
        return MODEL(z)

    with caplog.at_level(logging.WARNING):
        fnrobust.evaluate(cramped, (X, Y), eps=EPS, suite=TARGETED, quiet=quiet)
    assert (not caplog.text) == (capfd.readouterr() == ("", "")) == quiet


def test_one_of_anything_is_singular():
    report = fnrobust.evaluate(MODEL, (X[1:2], Y[1:2]), eps=1e-4, suite="fast", quiet=True)
    assert "1 example" in str(report) and "1 image" in str(report)
    assert not any(f" 1 {noun}s" in str(report) for noun in ("example", "image", "target"))
