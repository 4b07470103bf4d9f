"""Arrays, Datasets and iterables of batches as data."""

import random

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from fnrobust import InputError, config, data

X = torch.rand(40, 3, 4, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(40) % 3
PLAIN = data.Preprocess()
ON_CPU = {"execution.device": "cpu"}


class Examples(Dataset):
    def __init__(self, item=lambda i: (X[i], Y[i])):
        self.item = item

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return self.item(i)


class Flow(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def noisy(i):
    """Its first three values come from the three global generators."""
    x = X[i].clone()
    x[0, 0, :3] = torch.tensor([random.random(), np.random.rand(), torch.rand(())])
    return x, int(Y[i])


def batches():
    return zip(X.split(7), Y.split(7), strict=True)


def rows_of(x):
    return (x[:, None, 1] == X[:, 1]).flatten(2).all(2).nonzero()[:, 1]


def draws():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: (X.clone().requires_grad_(), Y),
        lambda: [X.double().permute(0, 2, 3, 1).numpy(), Y.tolist()],
        lambda: (list(X), torch.eye(3)[Y]),
        lambda: {"images": X, "labels": Y},
        lambda: {"train": (X[:5], Y[:5]), "test": Examples()},
        lambda: TensorDataset(X, Y),
        Examples,
        lambda: Examples(lambda i: {"pixel_values": X[i], "label": Y[i : i + 1]}),
        lambda: Examples(lambda i: (X[i], torch.eye(3)[Y[i]], "more")),
        lambda: DataLoader(Examples(), 7, shuffle=True, drop_last=True),
        lambda: DataLoader(Examples(), 7, collate_fn=lambda items: tuple(zip(*items, strict=True))),
        lambda: DataLoader(Flow(), 7),
        Flow,
        batches,
        lambda: list(batches()),
        lambda: [(X[:20], Y[:20]), (X[20:], Y[20:])],
        lambda: list(zip(X, Y, strict=True)),
    ],
    ids=range(17),
)
def test_any_data_gives_its_images_exactly_and_trains(make):
    source = data.open_test(make())
    (batch,) = data.eval_batches(source, data.default_preprocess(source), 40)
    assert torch.equal(batch.x, X) and torch.equal(batch.y, Y)
    assert len(data.open_test(make(), limit=9)) == 9
    if not isinstance(given := make(), dict):
        splits = data.open_data(given)
        seen = list(data.Loader(splits.train, 6).batches())
        rows, held = rows_of(torch.cat([b.x for b in seen])), data.LazyImages(splits.val, PLAIN)[:]
        assert sorted([*rows.tolist(), *rows_of(held).tolist()]) == list(range(40))
        assert torch.equal(torch.cat([b.y for b in seen]), Y[rows])


def test_a_datasets_random_transforms_follow_the_seed_and_the_step_alone():
    source, before = data.open_source(Examples(noisy)), draws()

    def x(start, stop, seed=0, workers=None):
        loader = data.Loader(source, 8, seed=seed, workers=workers)
        return torch.cat([batch.x for batch in loader.batches(start, stop)])

    whole = x(0, 10)
    assert draws() == before and not source.warnings
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    assert torch.equal(x(7, 10), whole[56:]) and torch.equal(x(7, 10, workers=2), whole[56:])
    noise = torch.cat([whole, x(0, 5, seed=1)])[:, 0, 0, :3]
    assert len(noise.unique()) == noise.numel()
    assert data.digest(source) == data.digest(data.open_source(Examples(noisy)))


def test_an_image_folder_keeps_its_names_and_is_not_read_to_find_its_labels(tmp_path):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import ToTensor

    reads = []
    folder = ImageFolder(
        toys.write_folders(tmp_path, 90), lambda x: reads.append(1) or ToTensor()(x)
    )
    source = data.open_source(DataLoader(folder, 5, sampler=SubsetRandomSampler(range(10, 90))))
    assert source.classes == ("ant", "bee", "cat") and len(reads) < 40
    assert data.digest(source) == data.digest(data.open_source(tmp_path).select(range(10, 90)))


def test_a_generator_of_its_own_is_noticed():
    generator = np.random.default_rng()
    source = data.open_source(Examples(lambda i: (X[i] * generator.random(), Y[i])))
    assert "generator of its own" in source.warnings[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Examples(lambda i: (X[i] * 4 - 2, Y[i])), "normalised"),
        (DataLoader(Examples(lambda i: (X[i] * 4 - 2, Y[i])), 4), "normalised"),
        ([(X * 4 - 2, Y)], "normalised"),
        (Examples(lambda i: X[i]), "images with labels"),
        (Examples(lambda i: (X[i], torch.full((3,), 1 / 3))), "one-hot"),
        (Examples(lambda i: {"photo": X[i]}), "but gives: photo"),
        ([(X, Y[:-1])], "40 images but 39 labels"),
        (X, "no labels"),
        (iter([]), "empty"),
        (3, "but is a int|must be a name"),
    ],
    ids=range(10),
)
def test_bad_objects_are_refused_when_they_are_opened(given, message):
    with pytest.raises(InputError, match=message):
        data.open_data(given)


def test_images_of_many_sizes_and_modes_are_brought_to_one():
    def item(i):
        return Image.new("RGBA" if i % 2 else "L", (4 + i, 5), "white"), "ab"[i % 2]

    for given in (Examples(item), map(item, range(40))):
        source = data.open_source(given)
        (batch,) = data.eval_batches(source, data.Preprocess(size=(4, 4)), 40)
        assert source.classes == ("a", "b") and (batch.x == 255).all()


def weighted():
    sampler = WeightedRandomSampler((Y > 0).double(), 48)
    return DataLoader(Examples(noisy), 5, sampler=sampler)


def test_an_iterable_is_read_anew_in_each_epoch_and_resumes_at_any_step():
    def loader():
        return data.Loader(data.open_data(weighted(), val=(X, Y)).train, 8)

    before, whole = draws(), list(loader().batches(0, 12, positions=True))
    assert draws() == before and loader().steps_per_epoch == 6
    assert loader().examples is None and whole[0].position is None
    assert all(torch.equal(b.y, Y[rows_of(b.x)]) and (b.y > 0).all() for b in whole)
    assert not torch.equal(whole[0].x, whole[6].x)
    for ours, theirs in zip(loader().batches(4, 12), whole[4:], strict=True):
        assert torch.equal(ours.x, theirs.x)
    assert data.digest(loader().source) == data.digest(loader().source)


def test_processes_share_an_iterables_batches():
    from fnrobust.parallel import World

    loader = data.Loader(data.open_data(weighted(), val=(X, Y)).train, 8)
    whole = next(loader.batches(3))
    for rank in range(2):
        part = next(loader.batches(3, world=World(rank, 2)))
        assert len(part.x) == 4 and torch.equal(part.x, whole.x[part.index])


def test_an_endless_iterable_needs_a_limit(monkeypatch):
    class Endless:
        def __iter__(self):
            while True:
                yield torch.rand(4, 3, 4, 4), torch.arange(4)

    monkeypatch.setattr(data.formats.streams, "MOST_EXAMPLES", 100)
    with pytest.raises(InputError, match="no end"):
        data.open_data(Endless())
    train = data.open_data(Endless(), limit=200, val=(X, Y)).train
    assert data.Loader(train, 8).steps_per_epoch == 25


def test_what_an_iterable_cannot_do_is_refused():
    train = data.open_data(Flow(), val=(X, Y)).train
    with pytest.raises(InputError, match="second source"):
        data.Loader(train, 8, second=data.arrays(X, Y))
    with pytest.raises(InputError, match="given noise"):
        data.Loader(data.with_label_noise(train, 0.5), 8)


def flipped(i):
    return X[i].flip(2) if torch.rand(()) < 0.1 else X[i], Y[i]


class Noisy(IterableDataset):
    def __iter__(self):
        return map(noisy, range(40))


@pytest.mark.parametrize(
    "make",
    [
        weighted,
        Noisy,
        lambda: DataLoader(Noisy(), 7),
        lambda: DataLoader(Examples(flipped), 7, collate_fn=lambda b: tuple(zip(*b, strict=True))),
    ],
    ids=range(4),
)
def test_nothing_is_held_out_of_an_iterable_that_augments(make):
    with pytest.raises(InputError, match="validation data of its own"):
        data.open_data(make())
    assert len(data.open_data({"train": make(), "val": (X, Y)}).val) == 40


def test_an_iterable_that_only_samples_never_trains_on_what_is_held_out():
    sampler = WeightedRandomSampler(torch.ones(40), 43)
    splits = data.open_data(DataLoader(Examples(), 5, sampler=sampler, drop_last=True))
    held = set(rows_of(data.LazyImages(splits.val, PLAIN)[:]).tolist())
    seen = {int(row) for b in data.Loader(splits.train, 8).batches(0, 60) for row in rows_of(b.x)}
    assert held and seen == set(range(40)) - held


def test_an_iterable_that_begins_to_augment_later_is_stopped():
    class Later(Flow):
        scale = 1.0

        def __iter__(self):
            return zip(X * self.scale, Y, strict=True)

    loader = data.Loader(data.open_data(given := Later()).train, 8)
    given.scale = 0.5
    with pytest.raises(InputError, match="validation data of its own"):
        next(loader.batches())


@pytest.mark.parametrize("make", [lambda: Examples(noisy), weighted], ids=["dataset", "iterable"])
def test_a_run_on_random_transforms_resumes_to_the_same_bits(tmp_path, monkeypatch, make):
    def train(out, **more):
        torch.rand(3), random.random(), np.random.rand()
        return config.train(
            data={"train": make(), "val": (X, Y)},
            epochs=2,
            batch_size=8,
            out=tmp_path / out,
            set=ON_CPU,
            quiet=True,
            **more,
        )

    train("whole")
    with toys.interrupted_at(monkeypatch, 6), pytest.raises(KeyboardInterrupt):
        train("parts")
    train("parts", resume=True)
    toys.assert_same_run(tmp_path / "parts", tmp_path / "whole")
