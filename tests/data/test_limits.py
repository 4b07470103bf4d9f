"""Which examples a limit takes, and which are held out. Each image is its own position."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import fnrobust
from fnrobust import InputError, config, data
from fnrobust.data.limit import limited_rows

SORTED = np.arange(400) // 40
X, Y = (torch.arange(400) / 400).view(-1, 1, 1, 1), torch.from_numpy(SORTED)


class Flow(IterableDataset):
    def __iter__(self):
        return zip(X.split(50), Y.split(50), strict=True)


def rows_of(source):
    return (
        (data.LazyImages(source, data.Preprocess(channels=1))[:] * 400).round().flatten().tolist()
    )


def by_position(x):
    return -((x.flatten(1)[:, :1] * 10 - 0.49 - torch.arange(10)) ** 2)


@pytest.mark.parametrize(
    "labels",
    [
        SORTED,
        SORTED[::-1],
        np.tile(np.arange(50) // 5, 80),
        np.where(np.arange(400) == 5, 9, SORTED),
        np.concatenate(
            [np.random.default_rng(0).permutation(np.arange(500) % 5) + k for k in (0, 5)]
        ),
        np.concatenate([np.zeros(80, int), np.random.default_rng(0).permutation(8000) % 10]),
    ],
    ids=["rising", "falling", "blocks", "nearly", "halves", "beginning"],
)
def test_a_limit_gives_each_class_of_sorted_labels_its_share(labels):
    counts = np.bincount(labels[limited_rows(labels, 80)], minlength=10)
    assert np.abs(counts - np.bincount(labels) * 80 / len(labels)).max() < 1


def test_a_limit_takes_the_first_of_shuffled_labels():
    generator = np.random.default_rng(0)
    for classes, total in [(2, 100), (10, 100), (10, 5000), (1000, 50), (1000, 5000)] * 40:
        labels = generator.integers(classes, size=total)
        assert limited_rows(labels, 20).tolist() == list(range(20))
    assert limited_rows(np.arange(400) % 10, 7).tolist() == list(range(7))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (X, Y),
        lambda: Subset(TensorDataset(X, Y), range(400)),
        lambda: DataLoader(
            TensorDataset(X, Y), 50, collate_fn=lambda b: tuple(zip(*b, strict=True))
        ),
        lambda: iter(Flow()),
    ],
    ids=["tensors", "dataset", "loader", "generator"],
)
def test_a_limit_is_spread_by_every_route(make):
    assert rows_of(data.open_test(make(), limit=20)) == list(range(0, 400, 20))
    report = fnrobust.evaluate(by_position, make(), suite="clean", limit=20)
    assert (
        np.bincount(report.examples["labels"]).tolist() == [2] * 10 and report.clean_correct == 20
    )


def test_a_limit_is_spread_over_inputs_that_are_not_images():
    report = fnrobust.evaluate(by_position, (X.flatten(1), Y), suite="clean", limit=20)
    assert (
        np.bincount(report.examples["labels"]).tolist() == [2] * 10 and report.clean_correct == 20
    )


def test_trainings_limits_are_spread_unless_the_run_was_stored_before(tmp_path):
    for split in ("train", "val"):
        np.savez(tmp_path / f"{split}.npz", images=X, labels=Y)
    settings = {"data.source": tmp_path, "data.limit": 80, "data.val_size": 20}
    for guess, train, val in [
        (False, range(0, 400, 5), range(0, 400, 20)),
        (True, range(80), range(20)),
    ]:
        section = config.load(None, {**settings, "data.guess": guess}).data
        splits = config.building.data.open_splits(tmp_path, section, labelled=True)
        assert (rows_of(splits.train), rows_of(splits.val)) == (list(train), list(val))
    with pytest.raises(InputError, match="sorted by class"):
        data.open_data(Flow(), limit=80)


def test_every_route_holds_out_the_same_images():
    trained = config.building.data.open_splits((X, Y), config.load().data, labelled=True)
    held = rows_of(trained.val)
    assert not set(held) & set(rows_of(trained.train))
    assert rows_of(data.open_test((X, Y), held_out=True)) == held
    assert rows_of(data.open_data((X, Y + 1)).val) == held
    assert rows_of(data.open_data(Flow()).val) == sorted(held)
