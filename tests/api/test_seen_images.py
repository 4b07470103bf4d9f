"""Which images a run saw. The truth is what its loader was given."""

import shutil

import numpy as np
import pytest
import toys
from PIL import Image

import fnrobust


def clean(run, data=None, **more):
    return fnrobust.evaluate(run, data, suite="clean", device="cpu", **more)


def said(report, words):
    return any(words in warning for warning in report.warnings)


@pytest.fixture
def photos(train, tmp_path):
    """A run that held 6 of 60 photos out. Then one is added, and another renamed."""
    folder = toys.write_folders(tmp_path / "photos", 60)
    run = train(data__source=folder, train__epochs=1).path
    before = clean(run)
    Image.fromarray(toys.images(1, 99)[0][0]).save(folder / "ant" / "000-new.png")
    (folder / "bee" / "001.png").rename(folder / "bee" / "zzz.png")
    return run, folder, before


def test_after_a_photo_is_added_only_unseen_images_are_scored(photos, tmp_path):
    run, folder, before = photos
    moved = shutil.copytree(folder, tmp_path / "moved")
    for report in (clean(run), clean(run / "last.safetensors", moved)):
        assert report.n == 7 and set(before.examples["images"]) < set(report.examples["images"])
        assert said(report, "trained on 54 of these 61") and said(report, "6 of these 7")
    assert clean(run, limit=3).n == 3
    (tmp_path / "list.txt").write_text("\n".join(map(str, sorted(folder.glob("*/*")))))
    assert said(clean(run, files=tmp_path / "list.txt"), "may be too high")


@pytest.mark.parametrize("record", [None, b"damaged"])
def test_a_run_with_no_record_of_its_images_warns_of_changed_data(photos, record):
    run, _, _ = photos
    (run / "seen.safetensors").unlink()
    if record:
        (run / "seen.safetensors").write_bytes(record)
    assert said(clean(run), "too high")


def test_the_validation_file_is_known_under_any_name(train, toy, tmp_path):
    images, labels = toys.images(12, 7)
    np.savez(tmp_path / "val.npz", images=images, labels=labels, classes=toys.CLASSES)
    run = train(data__val=tmp_path / "val.npz", train__epochs=1).path
    assert said(clean(run, (images[::-1].copy(), labels[::-1].copy())), "chose the best")
    assert not said(clean(run), "chose the best") and not said(clean(run), "trained on")
    (run / "seen.safetensors").unlink()
    assert said(clean(run, tmp_path / "val.npz"), "chose the best")


def test_training_images_in_a_test_split_are_counted(trained, toy, tmp_path):
    seen, fresh = np.load(toy / "train.npz"), toys.images(5, 11)
    mixed = [
        np.concatenate([seen[k], new]) for k, new in zip(("images", "labels"), fresh, strict=True)
    ]
    report = clean(trained, {"test": tuple(mixed)})
    assert report.n == 111 and said(report, "trained on 96 of these 111")


def test_a_split_that_is_named_is_taken_whole(trained):
    report = clean(trained, read={"test_split": "train"})
    assert report.n == 106 and said(report, "trained on 96 of these 106")
