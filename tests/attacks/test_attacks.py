import itertools

import pytest
import torch

from fnrobust import InputError, attacks, random, tree
from fnrobust.attacks import (
    apgd,
    best_of,
    cross_entropy,
    fab,
    fgsm,
    l1,
    l2,
    linf,
    margin,
    pgd,
    square,
)

RADII = {linf: 0.1, l2: 1.0, l1: 5.0}
ATTACKS = {
    "fgsm": fgsm,
    "pgd": lambda threat: pgd(threat, steps=3),
    "pgd-gaussian": lambda threat: pgd(threat, steps=3, start="gaussian"),
    "apgd": lambda threat: apgd(threat, steps=3),
    "apgd-random": lambda threat: apgd(threat, steps=3, random_start=True),
    "fab": lambda threat: fab(threat, steps=3, random_start=True),
    "square": lambda threat: square(threat, queries=3),
}
every_attack = pytest.mark.parametrize("name", ATTACKS)
every_norm = pytest.mark.parametrize("norm", RADII)


def margin_of(network, rows=slice(None)):
    y = network.module(network.x).argmax(1)[rows]
    return lambda z: margin(network.module(z), y)


@pytest.mark.parametrize(
    ("norm", "steps", "label"),
    list(itertools.product([linf, l2], [1, 2, 10, 25], ["hard", "soft"])),
)
def test_apgd_matches_the_authors(network, known, norm, steps, label):
    threat, y = norm(RADII[norm]), network.y if label == "hard" else network.y_soft

    def score(z):
        return cross_entropy(network.module(z), y)

    x_adv = apgd(threat, steps=steps)(score, network.x, random.key(0))
    name = f"{threat.norm}.{steps}.{label}"
    torch.testing.assert_close(x_adv, known("apgd")[f"{name}.x_adv"], atol=1e-9, rtol=0)
    torch.testing.assert_close(score(x_adv), known("apgd")[f"{name}.loss"], atol=1e-9, rtol=0)


@every_attack
@every_norm
def test_attack_is_pure_stays_in_bounds_and_beats_noise(network, name, norm):
    threat, score, key = norm(RADII[norm]), margin_of(network), random.key(0)
    attack = square(threat, queries=100) if name == "square" else ATTACKS[name](threat)
    x = network.x.clone()
    x[:, :, 0], x[:, :, 1] = 0, 1
    before, generator = x.clone(), torch.get_rng_state()
    x_adv = attack(score, x, key)
    assert torch.equal(x, before) and torch.equal(generator, torch.get_rng_state())
    assert torch.equal(x_adv, attack(score, x, key)) and not x_adv.requires_grad
    assert all(p.grad is None for p in network.module.parameters())
    assert (x_adv - x).flatten(1).norm(threat.order, 1).max() <= threat.eps + 1e-9
    assert x_adv.min() >= 0 and x_adv.max() <= 1
    chance = max(score(x).mean(), score(threat.sample(key, x)).mean())
    assert score(x_adv).mean() > chance + 0.01


@every_attack
@every_norm
def test_radius_zero_returns_the_input(network, name, norm):
    x_adv = ATTACKS[name](norm(0.0))(margin_of(network), network.x, random.key(0))
    torch.testing.assert_close(x_adv, network.x, atol=1e-12, rtol=0)


@every_attack
@every_norm
def test_an_example_is_attacked_alike_in_any_batch(network, name, norm):
    attack, keys = ATTACKS[name](norm(RADII[norm])), random.split(random.key(0), 8)
    whole = attack(margin_of(network), network.x, random.key(0))
    part = attack(margin_of(network, slice(2, 5)), network.x[2:5], keys[2:5])
    torch.testing.assert_close(part, whole[2:5])


@every_attack
@every_norm
def test_vmap_over_radii_matches_a_loop(network, name, norm):
    score = margin_of(network)

    def run(eps, key):
        return ATTACKS[name](norm(eps))(score, network.x, key)

    radii = torch.tensor([0.5, 1.0], dtype=torch.float64) * RADII[norm]
    keys = random.split(random.key(0))
    looped = torch.stack([run(float(eps), key) for eps, key in zip(radii, keys, strict=True)])
    torch.testing.assert_close(tree.vmap(run)(radii, keys), looped)


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("fgsm", linf),
        ("pgd", l2),
        ("apgd", linf),
        *(pytest.param(n, l1, marks=pytest.mark.slow) for n in ("apgd", "fab", "square")),
    ],
)
def test_compiles_whole_and_once_for_all_radii(network, name, norm):
    score = margin_of(network)
    network.module.requires_grad_(False)

    def run(eps, x, key):
        return ATTACKS[name](norm(eps))(score, x, key)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for factor, stance in ((1.0, "default"), (0.5, "fail_on_recompile")):
        args = torch.tensor(factor * RADII[norm]), network.x, random.key(0)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*args), run(*args))


@pytest.mark.filterwarnings("ignore:Some gradients were not finite")
@every_attack
@every_norm
def test_a_nan_gradient_gives_no_nan_pixels(network, name, norm):
    def score(z):
        return (z * 0).sqrt().sum((1, 2, 3)) - 1

    assert ATTACKS[name](norm(RADII[norm]))(score, network.x, random.key(0)).isfinite().all()


@every_norm
def test_apgd_skips_the_gradient_that_nobody_reads(network, norm):
    score, passes = margin_of(network), []

    def counted(z):
        passes.append(torch.is_grad_enabled())
        return score(z)

    apgd(norm(RADII[norm]), steps=2)(counted, network.x, random.key(0))
    assert passes == [True, True, False]


@every_norm
def test_gradient_attacks_take_examples_of_any_shape(norm):
    x, weight = torch.full((4, 6), 0.5), torch.arange(6.0) - 2.5
    x_adv = apgd(norm(0.2), steps=10)(lambda z: z @ weight, x, random.key(0))
    dual = {linf: 1, l2: 2, l1: torch.inf}[norm]
    torch.testing.assert_close((x_adv - x) @ weight, (0.2 * weight.norm(dual)).expand(4))


def test_fgsm_and_pgd_follow_their_formulas():
    x, weight, key = torch.tensor([[0.0, 0.5, 0.95]]), torch.tensor([-1.0, -2, 3]), random.key(0)

    def check(attack, expected):
        torch.testing.assert_close(attack(lambda z: z @ weight, x, key), torch.tensor([expected]))

    check(fgsm(linf(0.1), noise=0), [0, 0.4, 1])
    check(fgsm(linf(0.1), noise=0, step_size=0.2, project=False), [-0.2, 0.3, 1.15])
    check(pgd(linf(0.1), steps=2, step_size=0.02, start="none"), [0, 0.46, 0.99])
    check(pgd(linf(0.1), steps=5, start="none"), [0, 0.4, 1])


@every_norm
@pytest.mark.parametrize("every_class", [False, True])
def test_fab_finds_the_distance_to_a_linear_boundary(norm, every_class):
    weight, x = random.normal(random.key(1), (3, 20)), torch.full((1, 20), 0.5)
    offsets = torch.tensor([0.3, 0.1, 0.6])
    distances = offsets / weight.norm({linf: 1, l2: 2, l1: torch.inf}[norm], 1)
    shortest = float(distances.min() if every_class else distances[0])

    def score(z):
        margins = (z - x) @ weight.T - offsets
        return margins if every_class else margins[:, 0]

    x_adv = fab(norm(1.02 * shortest), steps=30)(score, x, random.key(0))
    assert score(x_adv).max() > 0
    assert torch.equal(fab(norm(0.98 * shortest), steps=30)(score, x, random.key(0)), x)


@every_norm
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 4), (1, 14, 9), (3, 20, 2)])
def test_square_takes_any_image_size_and_reaches_the_last_pixel(norm, shape):
    x = torch.full((4, *shape), 0.5)
    x_adv = square(norm(0.2), queries=150)(lambda z: z[:, 0, -1, -1], x, random.key(0))
    assert norm(0.2).size(x_adv - x).max() <= 0.2 + 1e-5
    assert x_adv[:, 0, -1, -1].max() > 0.5


def visited(attack, score, x):
    points = []
    attack(lambda z: points.append(z.detach()) or score(z), x, random.key(0))
    return [z - x for z in points]


def test_pgds_default_steps_add_up_to_one_and_a_half_radii():
    moves = visited(pgd(linf(0.1), steps=5, start="none"), torch.sum, torch.full((1, 1), 0.5))
    assert torch.cat(moves).flatten().tolist() == pytest.approx([0, 0.03, 0.06, 0.09, 0.1], 1e-4)


@every_norm
def test_fabs_random_start_is_at_half_the_radius(norm):
    attack = fab(norm(0.2), steps=1, random_start=True)
    start = visited(attack, lambda z: z.sum(1) - 99, torch.full((3, 8), 0.5))[0]
    torch.testing.assert_close(start.norm(norm(0.2).order, 1), torch.full((3,), 0.1))


def test_l1_apgd_narrows_its_steps_to_the_steepest_pixels():
    """It begins by moving 20 of the 400, and can go down to 2."""
    x, weight = torch.full((1, 400), 0.5).double(), 0.9 ** torch.arange(400).double()
    x_adv = apgd(l1(0.2), steps=40)(lambda z: z @ weight, x, random.key(0))
    assert (x_adv - x) @ weight > 0.99 * 0.2 * weight[:2].mean()


def test_eot_sees_through_noise_in_the_gradient():
    x = torch.full((1, 200), 0.5)

    def gain(eot):
        with random.forked(random.key(0)):
            attack = pgd(linf(0.1), steps=1, start="none", eot=eot)
            x_adv = attack(lambda z: (z * (1 + 4 * torch.randn_like(z))).sum(1), x, random.key(0))
        return (x_adv - x).mean()

    assert gain(1) < 0.05 < 0.09 < gain(100)


def test_restarts_keep_each_examples_best(network):
    score, attack, key = margin_of(network), fgsm(linf(0.1), step_size=0.01), random.key(0)
    each = torch.stack([score(attack(score, network.x, k)) for k in random.split(key, 4)])
    assert len(each.argmax(0).unique()) > 1
    assert torch.equal(score(best_of(attack, restarts=4)(score, network.x, key)), each.amax(0))


def test_trace_follows_an_attack_without_changing_it(network):
    threat, key, y = linf(0.1), random.key(0), network.module(network.x).argmax(1)
    attack = apgd(threat, steps=5)
    x_adv, points = attacks.trace(attack, threat, network.module, network.x, y, key)
    assert torch.equal(x_adv, attack(lambda z: cross_entropy(network.module(z), y), network.x, key))
    assert len(points) == 7 and points[0].accuracy == 1 > points[-1].robust_accuracy
    assert points[0].step == 0 and points[1].step == pytest.approx(0.1)
    assert points[-1].loss == pytest.approx(points[-2].best_loss)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pgd(linf(0.1), steps=0), "steps must be at least 1"),
        (lambda: pgd(linf(0.1), steps=1, start="unifrom"), "Did you mean 'uniform'"),
        (lambda: fgsm(linf(0.1), step_size=-1), "step_size"),
        (lambda: apgd(linf(0.1), steps=1, eot=0), "eot"),
        (lambda: square(linf(0.1), area=2), "area"),
        (lambda: square(linf(0.1))(torch.sum, torch.zeros(2, 3), random.key(0)), "N×C×H×W"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize("decades", [1, 8, 30])
def test_l1_ascent_takes_the_largest_entries_however_widely_they_range(decades):
    sizes = torch.logspace(0, -decades, 60) * torch.tensor([1, -1]).repeat(30)
    grad = torch.cat([sizes, torch.zeros(940)])[None]
    expected = grad.sign() * (torch.arange(1000) < 50) / 50
    torch.testing.assert_close(attacks.l1(1).ascend(grad), expected)
    assert not attacks.l1(1).ascend(torch.zeros_like(grad)).any()
