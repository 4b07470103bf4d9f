from random import Random

import numpy as np
import pytest
import tiny
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fnrobust import data, random
from fnrobust.data import Augment, Loader
from fnrobust.data.loading.order import shuffled
from fnrobust.data.transforms.mix import beta
from fnrobust.data.transforms.policies import Style, operate
from fnrobust.parallel import World
from fnrobust.training import Batch

KEY = random.key(0)
POLICIES = [
    "randaugment",
    "randaugment-original",
    "randaugment-torchvision",
    "autoaugment-cifar10",
    "augmix",
]
ON_DEVICE = [
    {"pad": 2},
    {"flip": 0.5, "vertical_flip": 0.5},
    {"color_jitter": 0.4},
    {"rotation": 30},
    {"cutout": 1.0},
    {"erase": 1.0, "erase_count": 2},
    {"erase": 1.0, "erase_fill": "clipped"},
    {"mixup": 0.8, "cutmix": 1.0, "mix_mode": "pair"},
    {"cutmix_sides": (0.3, 0.8), "mix_mode": "example"},
]


def numbered(count, start=0):
    """Each image is filled with its label, which is its number."""
    numbers = np.arange(start, start + count)
    return data.arrays(
        np.tile(numbers.astype(np.uint8)[:, None, None], (1, 4, 4)),
        numbers,
        list(map(str, range(200))),
    )


@given(st.integers(1, 300), st.integers(0, 99))
def test_the_order_is_a_permutation(count, seed):
    assert sorted(shuffled(random.key(seed), torch.arange(count), count).tolist()) == list(
        range(count)
    )


def test_each_epoch_is_a_new_order_that_the_seed_decides():
    def order(seed, epoch):
        return torch.cat(
            [b.y for b in Loader(numbered(40), 8, seed=seed).batches(5 * epoch)]
        ).tolist()

    assert sorted(order(0, 0)) == sorted(order(0, 1)) == list(range(40))
    assert order(0, 1) == order(0, 1) and order(0, 0) != order(0, 1) != order(1, 1)


@pytest.mark.parametrize(
    "options", [{"policy": p, "resized_crop": True} for p in POLICIES] + ON_DEVICE, ids=str
)
def test_augmentation_acts_stays_in_range_and_ignores_workers_and_processes(options):
    source, augment = data.arrays(*toys.images(32)), Augment(**options)

    def batch(world, workers, augment=augment):
        ((x, y, index, *_),) = Loader(source, 8, augment=augment, workers=workers).batches(
            5, 6, world
        )
        return data.batch_augment(augment, 3)(Batch(x / 255, y, index), KEY)

    whole = batch(World(), 1)
    assert not torch.equal(whole.x, batch(World(), 1, Augment()).x)
    assert whole.x.min() >= 0 and whole.x.max() <= 1
    for rank in range(2):
        part = batch(World(rank, 2), 3)
        tiny.assert_close((part.x, part.y), (whole.x[part.index], whole.y[part.index]), 1e-6)


def test_all_batch_augmentation_compiles_whole():
    apply = data.batch_augment(
        Augment(**{k: v for each in ON_DEVICE[:-1] for k, v in each.items()}), 5
    )
    compiled = torch.compile(apply, fullgraph=True, backend="aot_eager")
    tiny.assert_close(compiled(tiny.batch(), KEY), apply(tiny.batch(), KEY))


@pytest.mark.parametrize("options", [{"mixup": 1.0}, {"cutmix": 1.0}])
def test_a_mixed_label_has_the_share_of_its_pixels(options):
    y = (torch.arange(8) >= 4).long()
    x = y.float().view(8, 1, 1, 1).expand(8, 1, 8, 8)
    apply = data.batch_augment(Augment(mix_mode="example", **options), 2)
    mixed = apply(Batch(x, y), KEY)
    torch.testing.assert_close(mixed.x.mean((1, 2, 3)), mixed.y[:, 1])
    assert not torch.equal(mixed.x, x) and torch.equal(apply(Batch(x, y), KEY, 0.0).x, x)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 4.0])
def test_beta_draws_have_the_right_variance(alpha):
    assert beta(random.split(KEY, 20000), alpha).var() == pytest.approx(
        1 / (8 * alpha + 4), rel=0.03
    )


def test_splits_come_one_view_after_another_and_the_first_stays_clean():
    source = data.arrays(*toys.images(8))
    augment = Augment(splits=3, policy="augmix", erase=1.0, erase_clean_split=False)
    (plain,), (batch,) = (Loader(source, 8, augment=a).batches() for a in (None, augment))
    views = data.batch_augment(augment, 3)(batch._replace(x=batch.x / 255), KEY).x.chunk(3)
    assert torch.equal(batch.y, plain.y.repeat(3)) and torch.equal(views[0], plain.x / 255)
    assert not torch.equal(views[1], views[2])


def test_the_resolution_ramp_changes_the_batches():
    augment = Augment(size=128, min_size=32, ramp_epochs=(1, 4), resized_crop=True)
    batches = Loader(numbered(2), 2, augment=augment).batches(0, 6)
    assert [batch.x.shape[-1] for batch in batches] == [32, 32, 64, 96, 128, 128]


def test_a_second_source_has_its_share_of_every_batch():
    loader = Loader(numbered(30), 10, second=numbered(70, 100), ratio=0.7)
    batches = list(loader.batches())
    assert [int((b.y >= 100).sum()) for b in batches] == [7] * 10
    assert all(torch.equal(b.x[:, 0, 0, 0], b.y) for b in batches)
    assert Loader(numbered(30), 10, repeats=3).steps_per_epoch == 9


def test_label_noise_follows_its_definitions():
    source = data.arrays(np.zeros((5000, 1, 1), np.uint8), np.arange(5000) % 10)
    assert (data.with_label_noise(source, 0.4).labels != source.labels).mean() == pytest.approx(
        0.36, abs=0.01
    )
    assert data.with_label_noise(source, 1, kind="asymmetric").labels[:10].tolist() == [
        0,
        1,
        0,
        5,
        7,
        3,
        6,
        7,
        8,
        1,
    ]


def test_evaluation_sees_each_example_once_on_any_number_of_processes():
    shares = [
        data.eval_batches(numbered(11), data.Preprocess(), 4, World(rank, 3)) for rank in range(3)
    ]
    assert sorted(y for share in shares for batch in share for y in batch.y.tolist()) == list(
        range(11)
    )


@pytest.mark.parametrize("shape", [(50, 71), (93, 40)])
def test_preprocessing_is_torchvisions(shape):
    from torchvision.transforms import functional as F

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8))
    theirs = F.center_crop(F.resize(image, 32, F.InterpolationMode.BICUBIC), 28)
    assert np.array_equal(data.Preprocess(size=(28, 28), crop_fraction=0.875)(image), theirs)


@pytest.mark.parametrize("options", [{}, {"policy": "augmix"}, {"size": 6}], ids=str)
def test_positions_name_the_examples_of_both_sources_in_every_view(options):
    augment = Augment(splits=2, erase=1.0, **options)
    loader = Loader(numbered(30), 10, None, augment, second=numbered(70, 30), ratio=0.7, repeats=2)
    batches = list(loader.batches(positions=True))
    assert loader.examples == 100 and all(torch.equal(b.position, b.y) for b in batches)
    assert torch.cat([b.position for b in batches]).bincount().tolist() == [4] * 100
    share = next(loader.batches(3, world=World(1, 2), positions=True))
    assert torch.equal(share.position, batches[3].position[share.index])


def test_a_skipped_image_has_the_position_of_its_substitute(tmp_path):
    (toys.write_folders(tmp_path) / "ant" / "003.png").write_bytes(b"")
    source = data.open_source(tmp_path)
    loader = Loader(source, 24, skip_unreadable=True)
    (batch,) = loader.batches(positions=True)
    assert 1 not in batch.position and len(loader.skipped) == 1
    assert torch.equal(batch.x, data.LazyImages(source, loader.preprocess)[batch.position])


def test_the_order_and_the_crops_are_those_of_stored_runs():
    source = data.arrays(
        np.tile(np.arange(1, 26, dtype=np.uint8).reshape(5, 5), (9, 1, 1)), range(9)
    )
    augment = Augment(pad=2, policy="randaugment-torchvision", magnitude=0, operations=1)
    (batch,) = Loader(source, 8, augment=augment, seed=3).batches(2)
    assert (batch.y.tolist(), (batch.x > 0).sum((1, 2, 3)).tolist()) == (
        [2, 1, 6, 8, 5, 3, 0, 4],
        [15, 12, 12, 20, 16, 12, 15, 20],
    )


@pytest.mark.parametrize(
    ("scale", "level", "bits"),
    [("increasing", 1, 0), ("increasing", 0.5, 2), ("original", 0.1, 0), ("torchvision", 0, 8)],
)
def test_posterize_keeps_the_top_bits_down_to_none(scale, level, bits):
    values = np.arange(256, dtype=np.uint8).reshape(16, 16)
    style = Style(Random(0), Image.Resampling.NEAREST, (0,))
    result = operate(Image.fromarray(values).convert("RGB"), "Posterize", level, scale, style)
    assert np.array_equal(np.asarray(result)[..., 2], values.astype(int) >> 8 - bits << 8 - bits)
