"""A split that is chosen by its name."""

import numpy as np
import pytest
import toys
from PIL import Image

from fnrobust import InputError, data

SIZES = {"train": 30, "val": 6, "val_v2": 9, "extra": 12}


def write_folders(root, name, images, labels):
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / name / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name / str(label) / f"{i}.png")


def write_npz(root, name, images, labels):
    np.savez(root / f"{name}.npz", images=images, labels=labels)


def written(root, write, sizes):
    for seed, (name, size) in enumerate(sizes.items()):
        write(root, name, toys.images(size, seed)[0], np.arange(size) % 3)
    return root


@pytest.fixture(params=[write_folders, write_npz])
def root(request, tmp_path):
    return written(tmp_path, request.param, SIZES)


def test_each_role_takes_the_split_that_is_named(root):
    read = {"train_split": "Extra", "val_split": "val_v2", "test_split": "validation"}
    splits = data.open_data(root, read=read)
    assert [len(each) for each in splits[:3]] == [12, 9, 6]
    assert not splits.train.warnings
    test = data.open_test(root, read={"test_split": "val_v2"})
    assert (len(test), test.split) == (9, "val_v2")


def test_a_named_split_loses_its_usual_role(root):
    splits = data.open_data(root, read={"test_split": "val"}, val_size=3)
    assert (len(splits.train), splits.val.split, len(splits.test)) == (27, "held-out", 6)


def test_the_training_split_is_taken_whole_when_it_is_named(root):
    assert len(data.open_test(root, held_out=True, read={"test_split": "train"})) == 30


def test_mistakes_are_refused(root):
    with pytest.raises(InputError, match="Did you mean 'val_v2'"):
        data.open_test(root, read={"test_split": "val_v3"})
    with pytest.raises(InputError, match="for training and validation"):
        data.open_data(root, read={"train_split": "extra", "val_split": "extra"})
    with pytest.raises(InputError, match="Give one"):
        data.open_data(root, hold_out=True, read={"val_split": "val"})
    with pytest.raises(InputError, match="has no splits"):
        data.open_test(toys.images(6), read={"test_split": "test"})


@pytest.mark.parametrize("names", [("test_a", "test_b"), ("val", "valid"), ("day", "night")])
def test_a_name_decides_between_folders_that_could_be_one_split(tmp_path, names):
    sizes = dict(zip(names, (6, 9), strict=True))
    written(tmp_path, write_folders, sizes)
    for name, size in sizes.items():
        assert len(data.open_test(tmp_path, read={"test_split": name})) == size


@pytest.mark.slow
def test_a_saved_data_set_has_splits_of_any_name(tmp_path):
    datasets = pytest.importorskip("datasets")

    def table(size):
        images = [Image.fromarray(image) for image in toys.images(size)[0]]
        return datasets.Dataset.from_dict({"image": images, "label": np.arange(size) % 3})

    datasets.DatasetDict(clean=table(6), other=table(9)).save_to_disk(tmp_path)
    assert len(data.open_test(tmp_path, read={"test_split": "other"})) == 9
    with pytest.raises(InputError, match="test_split=clean"):
        data.open_test(tmp_path)
