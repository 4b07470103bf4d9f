"""Randomised smoothing, against a linear model's closed form and exact sums over all votes."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fnrobust import InputError, attacks, random
from fnrobust.evaluation import Examples, Options, measure
from fnrobust.evaluation.measurements import _smoothing_model
from fnrobust.evaluation.measurements.smoothing import Smoothing, l2_radius

SMOOTHING = Smoothing(radius=0.25, sigma=0.25, most_votes=2000)


def halfspace(distances):
    """A model of two classes, and images at these signed L2 distances from its boundary.

    Smoothing leaves such a model as it is. The pixels are near 1, so clipped noise would show.
    """
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    model[1].weight.data = torch.stack([torch.zeros(16), torch.full((16,), -0.25)])
    model[1].bias.data = torch.tensor([0.0, 3.8])
    x = (0.95 - torch.as_tensor(distances) / 4).view(-1, 1, 1, 1).repeat(1, 1, 4, 4)
    return model, x, torch.ones(len(x), dtype=torch.int64)


def smoothed(model, x, y, smoothing=SMOOTHING, **options):
    return measure(model, Examples(x, y), [smoothing], Options(**options))[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_linear_model_is_proved_as_far_as_its_closed_form_allows(device):
    distances = torch.linspace(-0.2, 0.8, 41)
    model, x, y = halfspace(distances)
    found = smoothed(model.to(device), x, y)
    assert not found.proved[distances <= 0.25].any() and found.proved[distances >= 0.32].all()
    clear = distances.abs() > 0.07
    assert torch.equal(found.predictions[clear], (distances[clear] > 0).long())
    assert found.votes[0] == found.votes[-1] == 128 and found.votes.max() <= 2000


def test_images_just_short_of_the_radius_are_proved_no_more_often_than_stated():
    smoothing = Smoothing(radius=0.25, sigma=0.25, alpha=0.3, most_votes=512)
    found = smoothed(*halfspace(torch.full((150,), 0.2499)), smoothing)
    assert 0 < found.proved.sum() <= 0.3 * 150  # Each image has its own noise.


def test_the_chance_of_a_false_proof_is_within_alpha_though_every_vote_is_looked_at():
    share, chances, false_proof = SMOOTHING.needed_share, np.ones(1), 0.0
    assert share == pytest.approx(stats.norm.cdf(1))
    for votes in range(1, 501):
        chances = np.convolve(chances, [1 - share, share])  # Of each number of wins.
        proves = np.array([SMOOTHING.proves(wins, votes) for wins in range(votes + 1)])
        false_proof += chances[proves].sum()
        chances[proves] = 0
    assert 0.0001 < false_proof <= 0.001


@pytest.mark.parametrize(("radius", "votes"), [(0.25, 55), (0.5, 459)])
def test_the_fewest_unanimous_votes_that_prove(radius, votes):
    smoothing = Smoothing(radius=radius, sigma=0.25)
    assert smoothing.proves(votes, votes) and not smoothing.proves(votes - 1, votes - 1)


@pytest.mark.parametrize("radius", [0.25, 0.5, 0.75])
def test_a_tenth_of_the_fixed_votes_prove_within_a_point_as_much(radius):
    """The votes are binomial draws, for a linear model whose distances spread evenly."""
    smoothing, draws = Smoothing(radius=radius, sigma=0.25), np.random.default_rng(0)
    shares = stats.norm.cdf(np.linspace(-0.5, 1.5, 500) / 0.25)

    def outcome(share):
        def count(numbers):
            return torch.from_numpy(draws.multinomial(len(numbers), [0, share, 1 - share]))

        return smoothing._vote(count, 0)

    _, proved, votes = np.mean([outcome(share) for share in shares], 0)
    fewest_wins = stats.binom.isf(0.001, 100_000, smoothing.needed_share) + 1
    fixed = stats.binom.sf(fewest_wins - 1, 100_000, shares).mean()
    assert abs(proved - fixed) < 0.01 and votes < 10_000


def test_the_batch_size_and_an_interruption_change_nothing(tmp_path):
    model, x, y = halfspace(torch.linspace(0.15, 0.35, 30))
    smoothing = Smoothing(radius=0.25, sigma=0.25, most_votes=300)
    expected = smoothed(model, x, y, smoothing)

    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        smoothed(model, x, y, smoothing, batch_size=7, state=tmp_path / "s", progress=interrupt)
    found = smoothed(model, x, y, smoothing, batch_size=50, state=tmp_path / "s")
    assert all(map(torch.equal, found, expected))
    assert not torch.equal(smoothed(model, x, y, smoothing, seed=1).votes, expected.votes)


def test_votes_are_not_resumed_for_a_model_that_changed_only_under_noise(tmp_path):
    model, x, y = halfspace([0.6])
    model.insert(0, nn.Hardtanh(-9.0, 9.0))
    smoothed(model, x, y, state=tmp_path / "s")
    model[0].max_val = 1.0
    with pytest.raises(InputError, match="model"):
        smoothed(model, x, y, state=tmp_path / "s")


def test_a_function_with_no_gradient_that_gives_only_labels():
    model, x, y = halfspace([-0.3, 0.1, 0.6])
    found = smoothed(lambda z: np.eye(2)[model(z).detach().numpy().argmax(1)], x, y)
    assert found.proved.tolist() == [False, False, True]
    assert found.predictions.tolist() == [0, 1, 1]


def test_the_model_itself_decides_what_its_quick_form_finds_close(monkeypatch):
    model, x, y = halfspace([0.21, 0.29])

    def nearly_tied(z):
        return 100 + model(z)

    def rounding_otherwise(exact, x):
        return lambda z: exact(z) + torch.tensor([0.0, 0.05])

    expected = smoothed(nearly_tied, x, y)
    monkeypatch.setattr(_smoothing_model, "for_attacks", rounding_otherwise)
    assert all(map(torch.equal, smoothed(nearly_tied, x, y), expected))


def test_nan_is_a_vote_for_no_class():
    def model(z):  # Class 0, which argmax gives for NaN too, wherever the first pixel is below 1.
        return torch.stack([(1 - z[:, 0, 0, 0]).sqrt() + 1, z[:, 0, 0, 1] * 0], 1)

    x = torch.tensor([0.0, 0.9, 1.0]).view(3, 1, 1, 1).repeat(1, 1, 2, 2)
    found = smoothed(model, x, torch.zeros(3, dtype=torch.int64))
    assert found.proved.tolist() == [True, False, False]


def test_nothing_is_proved_out_of_time_or_out_of_reach():
    far = Smoothing(radius=20.0, sigma=0.25)
    assert "do not prove an L2 radius of 20" in far.out_of_reach and SMOOTHING.out_of_reach is None
    for smoothing in (far, Smoothing(radius=0.25, sigma=0.25, timeout=0)):
        found = smoothed(*halfspace([3.0]), smoothing)
        assert found == (1, False, 128)


def _within_the_box(z):
    assert z.min() >= 0 and z.max() <= 1, "bad pixels"
    return z


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda z: z + 0.1 * torch.randn(()), "randomised"),
        (lambda z: z * math.nan, "not finite"),
        (lambda z: z - z.mean(), "others in its batch"),
        (_within_the_box, "not clipped.*bad pixels"),
    ],
)
def test_a_model_whose_votes_would_prove_nothing_is_refused(before, message):
    model, x, y = halfspace([0.5, 0.6])
    with pytest.raises(InputError, match=message):
        smoothed(lambda z: model(before(z)), x, y)


def test_linf_is_proved_out_to_the_corners_of_its_ball():
    corner = torch.full((3, 4, 4), 0.1)
    assert l2_radius(attacks.linf(0.1), 48) == pytest.approx(float(corner.norm()))
    with pytest.raises(InputError, match="not under l1"):
        l2_radius(attacks.l1(1.0), 48)


def test_the_noise_is_normal_and_independent_between_pixels_and_votes():
    noise = random.normal_with_tails(random.fold(random.key(0), torch.arange(4000)), (255,))
    assert stats.kstest(noise.flatten()[::5], "norm").pvalue > 0.001
    for level in (3, 4):
        beyond = int((noise.abs() > level).sum())
        assert stats.binomtest(beyond, noise.numel(), 2 * stats.norm.sf(level)).pvalue > 0.001
    with_the_next_vote = torch.cat([noise[:-1], noise[1:]], 1)
    for values in (with_the_next_vote, with_the_next_vote.abs()):
        assert torch.corrcoef(values.T).fill_diagonal_(0).abs().max() < 5.5 / math.sqrt(4000)


def test_the_noise_reaches_far_into_the_tails():
    # The hash of 0 is 0, which gives the furthest draw.
    assert random.normal_with_tails(torch.tensor(0)) == pytest.approx(math.sqrt(84 * math.log(2)))
