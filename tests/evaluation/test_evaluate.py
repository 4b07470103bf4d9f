import copy

import pytest
import tiny
import torch
from linear import linear, truly_robust

from fnrobust import InputError, attacks, evaluation
from fnrobust.evaluation import Stage, evaluate
from fnrobust.evaluation.suites.named import suite_of

NORMS = {"linf": 0.03, "l2": 0.25, "l1": 1.0}
BRIEF = [
    Stage("pgd", steps=10),
    Stage("apgd-ce", steps=10, restarts=2),
    Stage("apgd-dlr", steps=10, restarts=1),
    Stage("apgd-t", steps=10, targets=2),
    Stage("fab", steps=5, restarts=2),
    Stage("fab-t", steps=10, targets=2),
    Stage("square", steps=100),
]


@pytest.mark.parametrize("suite", ["short", "fast"])
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_a_linear_model_gets_exactly_its_true_count(suite, classes):
    model, x, y = linear(classes)
    eps = 0.1 if classes == 2 else 0.03
    result = evaluate(model, x, y, attacks.linf(eps), suite)
    assert torch.equal(result.robust, truly_robust(model, x, y, eps))
    assert 0 < result.robust_correct < result.clean_correct == 36
    assert ("non-standard" in result.title) == (classes < 4) and "AutoAttack" not in result.title


def test_a_curve_reuses_smaller_radii_and_is_exact_at_each():
    model, x, y = linear()
    result = evaluate(model, x, y, attacks.linf(0.03), "short", radii=[0.06, 0.01, 0])
    assert [r.threat.eps for r in result.curve] == [0, 0.01, 0.03, 0.06]
    for each in result.curve:
        assert torch.equal(each.robust, truly_robust(model, x, y, each.threat.eps))
    assert result.stages[0][:3:2] == ("smaller radii", result.curve[1].robust_correct)


@pytest.mark.parametrize("norm", NORMS)
def test_each_attack_alone_finds_allowed_points_that_fool_the_model(norm):
    model, x, y = linear()
    threat = attacks.threat_model(norm, NORMS[norm])
    before, generator = x.clone(), torch.get_rng_state()
    result = evaluate(model, x, y, threat, BRIEF, individual=True)
    assert all(stage.robust_correct < result.clean_correct for stage in result.stages)
    assert 0 < result.robust_correct <= min(stage.robust_correct for stage in result.stages)
    broken, z = list(result.adversarial), torch.stack(list(result.adversarial.values()))
    assert len(broken) == result.clean_correct - result.robust_correct
    assert (threat.size(z.double() - x[broken].double()) <= threat.eps).all()
    assert z.min() >= 0 and z.max() <= 1 and (model(z).argmax(1) != y[broken]).all()
    assert 0 < result.audit.largest_norm <= threat.eps
    assert torch.equal(x, before) and torch.equal(generator, torch.get_rng_state())
    at_zero = evaluate(model, x, y, attacks.threat_model(norm, 0), BRIEF)
    assert at_zero.robust_correct == result.clean_correct


def test_verdicts_do_not_depend_on_the_batch_size_and_the_module_is_left_alone():
    module, x = tiny.module().train(), tiny.batch(count=20).x
    y, before = copy.deepcopy(module).eval()(x).argmax(1), copy.deepcopy(module.state_dict())
    weak = [Stage("square", steps=15, restarts=2), Stage("apgd-t", steps=1, targets=2)]
    results = [evaluate(module, x, y, attacks.linf(0.04), weak, batch_size=n) for n in (1, 7, 64)]
    assert results[0].broken_by.unique().tolist() == [-1, 0, 1]
    assert all(torch.equal(result.broken_by, results[0].broken_by) for result in results)
    tiny.assert_close(dict(module.state_dict()), dict(before), 0)
    assert module.training


def test_all_wrong_all_broken_and_a_single_image_are_handled():
    model, x, y = linear()
    for suite in ("standard", "fast"):
        assert evaluate(model, x, model(x).argmin(1), attacks.linf(0.1), suite).clean_correct == 0
        assert evaluate(model, x[1:2], y[1:2], attacks.linf(0.9), suite).robust_correct == 0


@pytest.mark.parametrize(
    ("suite", "norm", "budgets"),
    [
        ("standard", "linf", "apgd-ce 100 1 0|apgd-t 100 1 9|fab-t 100 1 9|square 5000 1 0"),
        ("standard", "l1", "apgd-ce 100 5 0|apgd-t 100 1 5|fab-t 100 1 9|square 5000 1 0"),
        (
            "plus",
            "l2",
            "apgd-ce 100 5 0|apgd-dlr 100 5 0|fab 100 5 0|square 5000 1 0|"
            "apgd-t 100 1 9|fab-t 100 1 9",
        ),
        ("rand", "l2", "apgd-ce 100 1 0|apgd-dlr 100 1 0"),
        ("pgd", "linf", "pgd 50 1 0"),
    ],
)
def test_suites_have_the_published_budgets(suite, norm, budgets):
    plans = suite_of(suite, attacks.threat_model(norm, 0.1)).plans
    assert "|".join(f"{p.name} {p.steps} {p.restarts} {p.targets}" for p in plans) == budgets
    assert {p.eot for p in plans} == {20 if suite == "rand" else 1}


def test_a_robust_example_is_really_given_the_whole_budget():
    model, x, y = linear(10)
    counts = [0]

    def counted(z):
        counts[0] += len(z)
        return model(z)

    # A larger batch would have room for candidates that Square looks at early and then drops.
    result = evaluate(counted, x[1:2], y[1:2], attacks.linf(1e-5), batch_size=1)
    assert [stage.forward_passes for stage in result.stages] == [101, 909, 1800, 5001]
    assert 7811 < counts[0] < 7860 and result.title == "AutoAttack (standard)"


def _dynamic(model, z):
    with torch.enable_grad():
        at = z.detach().requires_grad_()
        torch.autograd.grad(model(at).sum(), at)
    return model(z)


@pytest.mark.parametrize(
    ("defence", "warning"),
    [
        (lambda model, z: model(z).roll(1, 1), "near the 20.0% of chance"),
        (_dynamic, "dynamic defence"),
    ],
)
def test_signs_of_a_false_figure_are_warned_of(defence, warning):
    model, x, y = linear()
    suite = [Stage("pgd", steps=2)]
    assert not evaluate(model, x, y, attacks.linf(0.03), suite).warnings
    assert warning in " ".join(
        evaluate(lambda z: defence(model, z), x, y, attacks.linf(0.03), suite).warnings
    )


def test_misleading_gradients_are_flagged_and_fast_then_spends_the_whole_budget():
    model, x, y = linear(count=20)
    result = evaluate(lambda z: model(2 * z.detach() - z), x, y, attacks.linf(0.03), "fast")
    assert "whole budget" in " ".join(result.warnings)
    assert "Gradient masking" in " ".join(result.warnings)
    assert result.robust_correct == truly_robust(model, x, y, 0.03).sum()


def test_a_search_in_bfloat16_is_confirmed_in_float32():
    model, x, y = linear()
    result = evaluate(model, x, y, attacks.linf(0.03), "short", precision="bfloat16")
    truth = truly_robust(model, x, y, 0.03)
    assert (result.robust >= truth).all() and result.robust_correct <= truth.sum() + 1


def test_flipping_attacks_the_averaged_model():
    model, x, _ = linear()
    mean = copy.deepcopy(model)
    weight = model[1].weight.view(5, 3, 4, 4)
    mean[1].weight.data = ((weight + weight.flip(-1)) / 2).flatten(1)
    y = mean(x).argmax(1)
    assert torch.equal(
        evaluate(model, x, y, attacks.linf(0.02), "short", flip=True).robust,
        truly_robust(mean, x, y, 0.02),
    )


def test_an_attack_of_ones_own_counts_only_inside_the_ball():
    model, x, y = linear()
    threat = attacks.linf(0.03)
    honest = evaluate(model, x, y, threat, [attacks.fgsm(threat)])
    cheat = evaluate(model, x, y, threat, [attacks.fgsm(attacks.linf(0.5))])
    assert honest.robust_correct < cheat.robust_correct == cheat.clean_correct
    assert "outside the ball" in cheat.warnings[0]


@pytest.mark.parametrize(
    "suite", [BRIEF, pytest.param("fast", marks=pytest.mark.slow)], ids=["custom", "fast"]
)
def test_resuming_loses_nothing_and_refuses_another_evaluation(tmp_path, suite):
    model, x, y = linear()
    threat, options = attacks.linf(0.03), {"state": tmp_path / "state", "batch_size": 4}

    def stop(now):
        if now.stage == "fab-t" and now.done > 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(model, x, y, threat, suite, progress=stop, **options)
    seen = []
    resumed = evaluate(model, x, y, threat, suite, progress=seen.append, **options)
    whole = evaluate(model, x, y, threat, suite, batch_size=4)
    assert seen[0].stage == "fab-t" and torch.equal(resumed.predictions, whole.predictions)
    torch.testing.assert_close(resumed.adversarial, whole.adversarial, rtol=0, atol=0)
    others = {"radius": (model, x, y, attacks.linf(0.02)), "data": (model, x / 2, y, threat)}
    for what, other in {**others, "model": (lambda z: -model(z), x, y, threat)}.items():
        with pytest.raises(InputError, match=f"differs in: {what}"):
            evaluate(*other, suite, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, x, y: (m, 4 * x - 2, y), "range from -2 to 2"),
        (lambda m, x, y: (m, x, y + 3), "5 classes"),
        (lambda m, x, y: (m, x, y[1:]), "class number for each"),
        (lambda m, x, y: (lambda z: m(z) / 0, x, y), "not finite"),
        (lambda m, x, y: (lambda z: m(z).sum(), x, y), "logits"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        evaluate(*change(*linear()), attacks.linf(0.03))


def test_identical_models_agree_to_their_entropy():
    model, x, _ = linear()
    entropy = torch.distributions.Categorical(logits=model(x)).entropy().mean().item()
    assert evaluation.agreement(model, model, x, batch_size=7) == pytest.approx(entropy)
    assert evaluation.agreement(lambda z: -model(z), model, x) > entropy


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1.5), ("l1", 10.0)])
def test_each_attack_is_as_strong_as_pyautoattacks(fashion, norm, eps):
    from pyautoattack import AutoAttack

    model, x, y = fashion[0], fashion[1][:24], fashion[2][:24]
    ours = evaluate(model, x, y, attacks.threat_model(norm, eps), individual=True, compile=False)
    for stage in ours.stages:
        peer = AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0)
        peer.attacks_to_run = [stage.name]
        theirs = (model(peer.run_standard_evaluation(x, y)[0]).argmax(1) == y).sum()
        assert abs(stage.robust_correct - theirs) <= 1 + (stage.name == "square"), stage.name
    assert ours.robust_correct < ours.clean_correct


@pytest.mark.parametrize(
    ("device", "compile"),
    [
        pytest.param("cpu", True, marks=pytest.mark.slow),
        pytest.param("cuda", False, marks=pytest.mark.cuda),
        pytest.param("cuda", True, marks=pytest.mark.cuda),
    ],
)
def test_compiled_and_captured_searches_agree_with_the_plain_one(device, compile, caplog):
    module, x = tiny.module().eval(), tiny.batch(count=50).x
    y, threat = module(x).argmax(1), attacks.linf(0.03)
    suite = [
        Stage("apgd-t", steps=30, targets=2),
        Stage("fab-t", steps=20, targets=1),
        Stage("square", steps=60),
    ]
    options = {"individual": True, "batch_size": 16}
    plain = evaluate(module, x, y, threat, suite, compile=False, **options)
    quick = evaluate(module.to(device), x, y, threat, suite, compile=compile, **options)
    for a, b in zip(plain.stages, quick.stages, strict=True):
        assert 0 < a.robust_correct < 50 and abs(a.robust_correct - b.robust_correct) <= 1
    assert "failed" not in caplog.text
