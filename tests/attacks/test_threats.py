"""Boxes, radii for each example or pixel, and threat models of a user's own."""

import math
from dataclasses import dataclass

import pytest
import torch
from linear import linear, truly_robust

from fnrobust import InputError, attacks, random
from fnrobust.attacks import ThreatModel, apgd, fab, fgsm, l1, l2, linf, perturb, pgd, square
from fnrobust.evaluation import Stage, check_suite, evaluate

ATTACKS = {
    "fgsm": fgsm,
    "pgd": lambda threat: pgd(threat, steps=2),
    "apgd": lambda threat: apgd(threat, steps=3, random_start=True),
    "fab": lambda threat: fab(threat, steps=2, random_start=True),
    "square": lambda threat: square(threat, queries=3),
}
BRIEF = [
    Stage("pgd", steps=8),
    Stage("apgd-t", steps=3),
    Stage("fab-t", steps=12),
    Stage("square", steps=30),
]
MASK = (torch.arange(4) < 2).float().expand(3, 4, 4)


class Half(ThreatModel):
    """The least that a threat model needs: Linf on the left half of the image."""

    def project(self, z, x):
        return self.clamp_to_box(x + (z - x).clamp(-self.eps, self.eps) * MASK)

    def ascend(self, grad):
        return grad.sign()

    def size(self, delta):
        return delta.abs().flatten(1).amax(1)


@dataclass(frozen=True)
class Masked(attacks.Linf):
    mask: torch.Tensor

    def project(self, z, x):
        return x + (super().project(z, x) - x) * self.mask


class ByRegion(ThreatModel):
    """It defines the quick forms of `project`, and all that FAB needs."""

    norm, order = "linf", math.inf
    ascend, size = Half.ascend, Half.size

    def region_of(self, x):
        return (x - self.eps * MASK).clamp(0, 1), (x + self.eps * MASK).clamp(0, 1)

    def project_onto(self, z, region):
        return z.clamp(*region)

    def noise_like(self, key, x):
        return super().noise_like(key, x) * MASK

    def dual_size(self, grad):
        return grad.abs().flatten(1).sum(1)

    def shortest(self, weight, room, gap):
        return linf(self.eps).shortest(weight * MASK, room * MASK, gap)


class QuickL2(attacks.L2):
    def project_onto(self, z, region):
        return region[0] + (super().project_onto(z, region) - region[0]) * MASK


def curved(count):
    """On a linear model FAB can land exactly on the boundary, where rounding decides the rest."""
    model, x, y = linear(count=count)
    return model.append(torch.nn.Tanh()).double(), x.double(), y


@pytest.mark.parametrize("name", ATTACKS)
@pytest.mark.parametrize(("norm", "eps"), [(linf, 0.1), (l2, 0.6), (l1, 2.0)])
def test_each_example_may_have_its_own_radius_though_they_are_as_many_as_the_width(name, norm, eps):
    model, x, y = curved(4)
    radii, keys = eps * torch.tensor([0, 1, 2, 0.5]).double(), random.split(random.key(0), 4)
    whole = ATTACKS[name](norm(radii))(attacks.ModelScore(model, y), x, keys)
    for i, radius in enumerate(radii.tolist()):
        score = attacks.ModelScore(model, y[i : i + 1])
        alone = ATTACKS[name](norm(radius))(score, x[i : i + 1], keys[i : i + 1])
        torch.testing.assert_close(whole[i : i + 1], alone, atol=1e-4, rtol=0)
    assert not torch.equal(whole, x)


@pytest.mark.parametrize("name", ATTACKS)
@pytest.mark.parametrize(("norm", "eps"), [(linf, 0.1), (l2, 0.6), (l1, 2.0)])
def test_another_box_is_the_same_problem_shifted(name, norm, eps):
    (model, x, y), low = curved(6), torch.tensor([-2.0, 0.5, 1])
    expected = perturb(ATTACKS[name](norm(eps)), model, x, y, seed=0)
    for start, shift in ((-1.0, -1.0), (low, low[:, None, None])):
        attack = ATTACKS[name](norm(eps, box=(start, start + 1)))
        found = perturb(attack, lambda z, shift=shift: model(z - shift), x + shift, y, seed=0)
        if (name, norm) == ("apgd", l1):  # It counts changed pixels, which rounding decides.
            found, expected = ((z - x).flatten(1).norm(1, 1) for z in (found - shift, expected))
            torch.testing.assert_close(found, expected)
            return
        torch.testing.assert_close(found - shift, expected)


@pytest.mark.parametrize(
    "radius",
    [
        torch.linspace(0, 0.06, 40),
        torch.tensor([0.0, 0.02, 0.07]).view(3, 1, 1),
        0.06 * MASK[0],
        random.uniform(random.key(3), (40, 3, 4, 4), 0, 0.06),
    ],
    ids=["example", "channel", "pixel", "both"],
)
def test_an_evaluation_with_many_radii_is_exact(radius):
    model, x, y = linear()
    spread = radius.view(-1, 1, 1, 1) if radius.ndim == 1 else radius
    threat, truth = linf(radius), truly_robust(model, x, y, spread)
    suite = [*BRIEF, pgd(threat, steps=3)]
    result = evaluate(model, x, y, threat, suite, individual=True, batch_size=32)
    assert torch.equal(result.robust, truth) and result.radius == float(radius.max())
    assert [stage.robust_correct for stage in result.stages[1:3]] == [truth.sum()] * 2
    assert all(stage.robust_correct < 36 for stage in result.stages)
    for i, z in result.adversarial.items():
        assert ((z.double() - x[i]).abs() <= spread.expand_as(x)[i]).all()


def test_an_evaluation_in_another_box_is_exact():
    model, x, y = linear()
    x = 4 * x - 2
    y = model(x).argmax(1)
    result = evaluate(model, x, y, linf(0.15, box=(-2, 2)), BRIEF, individual=True)
    truth = truly_robust(model, x, y, 0.15, -2, 2)
    assert torch.equal(result.robust, truth) and result.stages[2].robust_correct == truth.sum()
    assert (result.audit.min_pixel, result.audit.max_pixel) == (-2, 2)
    with pytest.raises(InputError, match=r"lie in \[-1, 1\], but these range from -2 to 2"):
        evaluate(model, x, y, linf(0.1, box=(-1, 1)))


@pytest.mark.parametrize("threat", [Half(0.06), Masked(0.06, MASK), ByRegion(0.06)], ids=type)
def test_a_threat_model_of_ones_own_acts_in_every_attack_and_evaluation(threat):
    model, x, y = linear()
    able = not isinstance(threat, Half)
    for name in list(ATTACKS)[: 5 if able else 3]:
        delta = perturb(ATTACKS[name](threat), model, x, y, seed=0) - x
        assert not (delta * (1 - MASK)).any() and 0 < delta.abs().max() <= 0.06 + 1e-6, name
    result = evaluate(model, x, y, threat, BRIEF[: 4 if able else 2], radii=[0.03])
    for each in result.curve:
        assert type(each.threat) is type(threat)
        assert torch.equal(each.robust, truly_robust(model, x, y, each.radius * MASK))
    assert result.robust_correct > truly_robust(model, x, y, 0.06).sum()
    assert not any(((z - x[i]) * (1 - MASK)).any() for i, z in result.adversarial.items())


def test_a_subclass_of_a_norm_projects_as_it_says_in_either_form():
    x = torch.full((2, 3, 4, 4), 0.5)
    for threat in (Masked(0.1, MASK), QuickL2(0.1 * 48**0.5)):
        z = pgd(threat, steps=1, start="none")(lambda z: z.sum((1, 2, 3)), x, 0)
        torch.testing.assert_close(z, x + 0.1 * MASK)
        torch.testing.assert_close(threat.project(x + 1, x), z)


def test_a_mask_may_differ_between_examples():
    model, x, y = linear()
    mask = (random.uniform(random.key(2), (40, 1, 4, 4)) < 0.5).float()
    result = evaluate(model, x, y, Masked(0.06, mask), BRIEF[1:2], batch_size=16)
    assert torch.equal(result.robust, truly_robust(model, x, y, 0.06 * mask))


def test_a_missing_ability_is_refused_before_the_model_runs():
    _, x, y = linear()
    for suite, attack in (("standard", "FAB"), ("fast", "FAB"), (["pgd", "square"], "Square")):
        with pytest.raises(InputError, match=f"{attack} cannot run under the threat model half"):
            evaluate(lambda z: 1 / 0, x, y, Half(0.1), suite)
        with pytest.raises(InputError, match=attack):
            check_suite(suite, Half(0.1))
    with pytest.raises(InputError, match="dual_size and shortest"):
        fab(Half(0.1))


def test_another_threat_model_is_not_called_autoattack():
    model, x, y = linear(count=2)
    result = evaluate(model, x, y, Masked(0.9, torch.ones(1)), "standard")
    assert not result.autoattack and "AutoAttack" not in result.title


class Inconsistent(Half):
    def size(self, delta):
        return delta.flatten(1).norm(dim=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: evaluate(m, x, y, Inconsistent(0.1), "pgd"), "project and size"),
        (lambda m, x, y: evaluate(m, x, y, linf(torch.ones(4) / 9), "pgd"), "does not fit"),
        (lambda m, x, y: evaluate(m, x, y, l2(MASK), "pgd"), "holds for a whole image"),
        (lambda m, x, y: evaluate(m, x, y, linf(MASK / 9), radii=[0.1]), "one number"),
        (lambda m, x, y: evaluate(m, x, y, linf(8)), "8/255"),
        (lambda m, x, y: evaluate(m, x, y, linf(x / 9), [lambda s, x, k: x]), r"Stage\(build"),
        (lambda m, x, y: linf(torch.tensor([0.1, -0.1])), "at least 0"),
        (lambda m, x, y: linf(0.1, box=(1, 0)), "above 0"),
    ],
)
def test_bad_threat_models_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call(*linear())


def test_the_l2_start_is_on_the_surface_and_the_linf_start_is_uniform():
    x, key = torch.full((200, 20), 0.5), random.key(0)
    torch.testing.assert_close((l2(0.1).sample(key, x) - x).norm(dim=1), torch.full((200,), 0.1))
    assert (linf(0.1).sample(key, x) - x).abs().mean() == pytest.approx(0.05, rel=0.05)
