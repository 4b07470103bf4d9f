import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fnrobust import InputError, random


def test_the_hash_is_splitmix64():
    # The first outputs of SplitMix64 from the state 0.
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [n % 2**64 for n in random._bits(torch.tensor(1), 3).tolist()] == published


def test_draws_follow_their_distributions():
    count = 200_001
    grid = (torch.arange(count) + 0.5) / count
    uniform, normal = (
        random.uniform(random.key(0), (count,)),
        random.normal(random.key(1), (count,)),
    )
    assert uniform.min() > 0 and uniform.max() < 1
    for quantiles in (uniform, torch.special.ndtr(normal)):
        assert (quantiles.sort().values - grid).abs().max() < 1.95 / count**0.5  # p = 0.001
    for draws in (uniform, normal):
        halves = torch.stack([draws[:100_000], draws[100_001:]])
        assert torch.corrcoef(halves)[0, 1].abs() < 0.01
    counts = random.randint(random.key(2), 7, (70_000,)).bincount()
    assert len(counts) == 7 and (counts - 10_000).abs().max() < 400


def test_neighbouring_seeds_and_children_share_no_draws():
    keys = torch.stack([random.key(seed) for seed in range(20)])
    keys = torch.cat([keys, random.split(keys, 20).flatten()])
    values = torch.cat([keys, random._bits(keys, 100).flatten()])
    assert len(values.unique()) == len(values)


@given(st.integers(0, 2**63 - 1), st.lists(st.integers(1, 4), max_size=3))
def test_a_batch_of_keys_draws_what_each_key_draws_alone(seed, shape):
    keys = random.split(random.key(seed), 3)
    assert torch.equal(keys[2], random.fold(random.key(seed), 2))
    for draw in (random.uniform, random.normal, lambda k, s: random.randint(k, 9, s)):
        alone = torch.stack([draw(key, shape) for key in keys])
        torch.testing.assert_close(draw(keys, shape), alone)
        torch.testing.assert_close(torch.vmap(draw, (0, None))(keys, shape), alone)


def test_permutation():
    order = random.permutation(random.key(0), 50).tolist()
    assert sorted(order) == list(range(50)) != order


def test_forked_repeats_and_leaves_the_global_generator_alone():
    def draw(seed):
        with random.forked(random.key(seed)):
            return torch.rand(()).item()

    before = torch.get_rng_state()
    assert draw(0) == draw(0) != draw(1)
    assert torch.equal(before, torch.get_rng_state())


def test_a_negative_seed_is_refused():
    with pytest.raises(InputError, match="seed must be at least 0"):
        random.key(-1)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_compiled_draws_equal_eager_ones_on_the_cpu(device):
    def draw(key):
        keys = random.split(random.fold(key, 3), 5)
        return keys, random.uniform(keys, (3, 33)), random.randint(keys, 10, (9,))

    compiled = torch.compile(draw, fullgraph=True)(random.key(7, device))
    for ours, eager in zip(compiled, draw(random.key(7)), strict=True):
        assert torch.equal(ours.cpu(), eager)
