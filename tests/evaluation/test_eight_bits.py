"""Adversarial images in 8 bits, on linear models, where the best such image is known."""

import pytest
import torch
from linear import linear, spread_out, truly_robust, withstands

from fnrobust import attacks, random, threats
from fnrobust.errors import InputError
from fnrobust.evaluation import Stage, evaluate


def in_8_bits(model, x, y):
    return model, (x * 255).round() / 255, y


def check_images(model, x, y, threat, images):
    for row, image in images.items():
        levels = (image * 255).round()
        assert torch.equal(levels / 255, image) and model(image[None]).argmax() != y[row]
        change = (levels - (x[row] * 255).round())[None].double()
        assert (
            threat.size(change if threat.chooses_positions else change / 255) <= threat.eps + 1e-9
        )


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_rounding_keeps_to_the_radius_and_leaves_no_step_unspent(norm):
    x = random.randint(random.key(0), 256, (50, 3, 4, 4)) / 255
    radii = random.uniform(random.key(1), (50,), 0, {"linf": 0.03, "l2": 0.1, "l1": 0.5}[norm])
    threat = getattr(attacks, norm)(radii)
    z = threat.sample(random.key(2), x)
    rounded = threats.round_within(threat, z, x)
    assert threats.is_8_bit(rounded) and (rounded - z).abs().max() <= 1 / 255 + 1e-6
    assert (threat.size((rounded - x).double()) <= radii + 1e-6).all()
    assert torch.equal(threats.round_within(threat, rounded, x), rounded)
    if norm != "l2":
        assert torch.equal((threat.size(rounded - x) * 255).round(), (radii * 255).floor())


@pytest.mark.parametrize("suite", ["pgd", "apgd-t", "fab-t", "square"])
def test_under_linf_the_count_is_that_of_the_radius_rounded_down(suite):
    model, x, y = in_8_bits(*linear(count=30))
    threat = attacks.linf(4.9 / 255)
    stage = Stage(suite, steps=300 if suite == "square" else 20, targets=4)
    result = evaluate(model, x, y, threat, [stage], bits=8)
    assert torch.equal(result.robust, truly_robust(model, x, y, 4 / 255))
    assert result.robust_correct > truly_robust(model, x, y, 4.9 / 255).sum()
    assert result.audit.largest_norm <= 4 / 255
    check_images(model, x, y, threat, result.adversarial)


def test_under_l2_a_radius_too_small_for_any_pixel_to_round_up_is_spent_on_the_best():
    """Each pixel's share is under half a level, and the best 8-bit image moves 9 by one level."""
    model, x, y = in_8_bits(*spread_out(classes=2, count=30, low=0.1, high=0.9))
    slope = (model[1].weight[0] - model[1].weight[1]).detach()
    rise = slope.abs().topk(9).values.sum() / 255
    leads = rise * torch.linspace(0.5, 1.5, len(x))
    x[:, 0, 0, 0] = torch.arange(len(x)) * 8 / 255  # This pixel names each image's own shift.
    shifts = leads - (model(x)[:, 0] - model(x)[:, 1]).detach()

    def shifted(z):
        own = shifts[(z[:, 0, 0, 0].detach() * 255 / 8).round().long()]
        return model(z) + torch.stack([own, 0 * own], 1)

    threat, y = attacks.l2(3 / 255), torch.zeros_like(y)
    result = evaluate(shifted, x, y, threat, [Stage("apgd-ce", steps=20, restarts=1)], bits=8)
    assert torch.equal(result.robust, leads > rise)
    check_images(shifted, x, y, threat, result.adversarial)


def test_a_search_is_not_led_astray_by_what_happens_between_the_levels():
    """Between the levels this model is always wrong, and its gradient points the wrong way."""
    model, x, y = in_8_bits(*linear(count=30))

    def decoy(z):
        between = (z * 255 - (z * 255).round()).abs().flatten(1).amax(1, keepdim=True) > 0.01
        return torch.where(between, -model(z), model(z))

    stage = Stage("apgd-t", steps=10, targets=4, loss="margin")
    result = evaluate(decoy, x, y, attacks.linf(4.5 / 255), [stage], bits=8)
    assert torch.equal(result.broken_by == 0, result.correct & ~truly_robust(model, x, y, 4 / 255))


@pytest.mark.parametrize(("norm", "eps"), [("l0", 6), ("patch", 3)])
def test_a_choice_of_positions_loses_nothing(norm, eps):
    model, x, y = in_8_bits(*spread_out(count=12))
    threat = threats.threat_model(norm, eps)
    result = evaluate(
        model, x, y, threat, [Stage("greedy", steps=3), Stage("square", steps=3)], bits=8
    )
    assert torch.equal(result.robust, withstands(model, x, y, norm, eps)) and result.adversarial
    check_images(model, x, y, threat, result.adversarial)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_minimum_radii_are_those_of_8_bit_images(norm):
    model, x, y = in_8_bits(*linear(classes=3, count=12))
    threat = threats.threat_model(norm, 0.01)
    exact, floats = (
        evaluate(model, x, y, threat, "clean", minimum=True, budget=0.2, bits=bits)
        for bits in (8, None)
    )
    for row, image in exact.nearest.items():
        check_images(model, x, y, threat.with_radius(exact.minimum_radii[row]), {row: image})
    assert not exact.warnings
    slack = 1.5 / 255 if norm == "l1" else 1 / 255
    assert (exact.minimum_radii <= 1.02 * floats.minimum_radii + slack).all()

    survivors = {
        row: bool(model((image[None] * 255).round() / 255).argmax() != y[row])
        for row, image in floats.nearest.items()
    }
    assert floats.survives_rounding == survivors and not all(survivors.values())


def test_a_state_keeps_the_survivors_and_is_not_shared_between_floats_and_8_bits(tmp_path):
    model, x, y = in_8_bits(*linear(count=12))

    def run(name, bits):
        return evaluate(model, x, y, attacks.linf(0.03), "pgd", bits=bits, state=tmp_path / name)

    first, again = run("floats", None), run("floats", None)
    assert first.survives_rounding == again.survives_rounding and any(
        again.survives_rounding.values()
    )
    run("levels", 8)
    for name, bits in [("floats", 8), ("levels", None)]:
        with pytest.raises(InputError, match="differs in: bits"):
            run(name, bits)


def test_what_has_no_8_bit_form_is_refused():
    model, x, y = linear()

    class Own(attacks.Linf):
        pass

    cases = [
        (attacks.linf(0.1), 8, "clean images must have 8 bits"),
        (attacks.linf(0.1), 4, "can only be 8"),
        (attacks.linf(0.1, box=(-1, 1)), 8, r"pixels in \[0, 1\]"),
        (Own(0.1), 8, "model of your own"),
    ]
    for threat, bits, message in cases:
        with pytest.raises(InputError, match=message):
            evaluate(model, x, y, threat, "pgd", bits=bits)
