"""L0, patches and alternation, against enumeration and closed forms."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from linear import spread_out, withstands

from fnrobust import InputError, attacks, random
from fnrobust.threats import Alternating

ATTACKS = {
    "fgsm": attacks.fgsm,
    "pgd": lambda threat: attacks.pgd(threat, steps=5, step_size=threat.eps / 2),
    "apgd": lambda threat: attacks.apgd(threat, steps=2),
    "square": lambda threat: attacks.square(threat, queries=400),
}
every_norm = pytest.mark.parametrize("norm", ["l0", "patch"])


def supports(norm, eps, height, width):
    """Every largest set of positions that the threat model allows."""
    places = list(itertools.product(range(height), range(width)))
    if norm == "l0":
        return list(itertools.combinations(places, eps))
    return [[(r, c) for r, c in places if 0 <= r - t < eps > c - u >= 0] for t, u in places]


@every_norm
@given(
    seed=st.integers(0, 99),
    eps=st.integers(0, 3),
    height=st.integers(1, 3),
    as_tensor=st.booleans(),
)
def test_projection_gives_the_nearest_allowed_image(norm, seed, eps, height, as_tensor):
    x = random.uniform(random.key(seed), (2, 2, height, 4)).double()
    z = x + random.normal(random.key(seed + 100), x.shape)
    threat = getattr(attacks, norm)(torch.tensor(eps + 0.7) if as_tensor else eps)
    found, nearest = threat.project(z, x), torch.full((2,), torch.inf).double()
    for support in supports(norm, eps, height, 4):
        candidate = x.clone()
        for row, column in support:
            candidate[..., row, column] = z[..., row, column].clamp(0, 1)
        nearest = nearest.minimum((candidate - z).square().sum((1, 2, 3)))
    torch.testing.assert_close((found - z).square().sum((1, 2, 3)), nearest)
    assert (threat.size(found - x) <= eps).all() and torch.equal(threat.project(found, x), found)


def test_sizes_count_positions_and_sides():
    delta = torch.zeros(3, 3, 5, 6)
    delta[1, :, 2, 2] = delta[2, 0, 1, 1] = delta[2, 1:, 2, 4] = -1e-4
    assert attacks.l0(1).size(delta).tolist() == [0, 1, 2]
    assert attacks.patch(1).size(delta).tolist() == [0, 1, 4]
    assert attacks.l0(1).size(delta.flatten(1)).tolist() == [0, 3, 3]
    with pytest.raises(InputError, match="needs images"):
        attacks.patch(1).size(delta.flatten(1))
    with pytest.raises(InputError, match="whole number"):
        attacks.threat_model("L0", "8/255")


@every_norm
@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack_keeps_to_the_threat_model_and_breaks_most_of_what_can_be(norm, name):
    (model, x, y), eps = spread_out(), {"l0": 4, "patch": 3}[norm]
    threat = getattr(attacks, norm)(eps)
    z = attacks.perturb(ATTACKS[name](threat), model, x, y, seed=0)
    assert threat.size(z - x).max() == eps and z.min() >= 0 and z.max() <= 1
    correct, robust = model(x).argmax(1) == y, withstands(model, x, y, norm, eps)
    broken = correct & (model(z).argmax(1) != y)
    assert not (broken & robust).any() and broken.sum() >= 0.7 * (correct & ~robust).sum() > 5


@every_norm
@pytest.mark.parametrize("name", ["apgd", "square"])
def test_each_example_may_have_its_own_radius_in_any_box(norm, name):
    (model, x, y), radii = spread_out(count=4), torch.tensor([0.0, 1, 2, 3])
    threat = getattr(attacks, norm)(radii, box=(-1, 1))
    attack = attacks.square(threat, queries=30) if name == "square" else ATTACKS[name](threat)
    z = attacks.perturb(attack, model, x, y, seed=0)
    assert torch.equal(threat.size(z - x), radii) and z.min() == -1 and z.max() == 1


def test_alternation_is_the_attack_of_whichever_threat_model_has_its_turn():
    model, x, y = spread_out(count=6)
    members = (
        (attacks.linf, 1.0),
        (attacks.l2, 10.0),
        (attacks.l0, 3 / 0.07),
        (attacks.patch, 2 / 0.07),
    )

    def attacked(threat):
        return attacks.apgd(threat, steps=3)(attacks.ModelScore(model, y), x, keys)

    def at(turn):
        return attacked(Alternating(torch.tensor(0.07), members, turn))

    keys, turns = random.split(random.key(0), 6), torch.arange(4.0)
    expected = torch.stack([attacked(build(0.07 * scale)) for build, scale in members])
    torch.testing.assert_close(torch.vmap(at)(turns), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(at(1.0), expected[1])
