"""Files as people have them."""

import numpy as np
import pytest
import torch
import toys
from PIL import Image

from fnrobust import InputError, data

NAMES = ("ant", "bee", "cat")
IMAGES, LABELS = toys.images(12)
FLOATS = np.random.default_rng(0).random((12, 3, 8, 8), np.float32)


def tensors(source, preprocess=None):
    (batch,) = data.eval_batches(source, preprocess or data.Preprocess(), len(source))
    return batch.x.numpy(), batch.y.numpy()


def assert_holds(source, images=IMAGES, labels=LABELS, names=NAMES):
    """Each image has its class, in whatever order."""
    x, y = tensors(source)
    found = {image.transpose(1, 2, 0).tobytes(): source.classes[k] for image, k in zip(x, y)}  # noqa: B905
    assert found == {image.tobytes(): names[k] for image, k in zip(images, labels, strict=True)}


def write_flat(folder, images=IMAGES):
    folder.mkdir(parents=True)
    for i, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{i:03}.png")


@pytest.mark.parametrize(
    "stored",
    [
        {"images": IMAGES.transpose(0, 3, 1, 2), "labels": LABELS[:, None]},
        {"X": IMAGES.astype(np.int64), "y": np.eye(3)[LABELS]},
        {"data": IMAGES.astype(np.uint16), "targets": LABELS.astype(float)},
        {"arr_0": IMAGES, "arr_1": LABELS.astype(str)},
        {"x_train": IMAGES, "y_train": LABELS},
    ],
)
def test_arrays_in_any_layout_give_the_same_batch(tmp_path, stored):
    np.savez_compressed(tmp_path / "a.npz", **stored)
    x, y = tensors(data.open_source(tmp_path / "a.npz"))
    assert x.dtype == np.uint8 and np.array_equal(x, IMAGES.transpose(0, 3, 1, 2))
    assert np.array_equal(y, LABELS)


@pytest.mark.parametrize("kind", [str, bytes])
def test_names_as_labels_become_classes(tmp_path, kind):
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=np.array(NAMES, kind)[2 - LABELS])
    assert_holds(data.open_source(tmp_path / "a.npz"), labels=2 - LABELS)


@pytest.mark.parametrize(
    "keys",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "test_images", "test_labels"),
        ("trainX", "trainY", "testX", "testY"),
    ],
)
@pytest.mark.parametrize("where", ["file", "folder", "npy"])
def test_the_names_of_arrays_tell_the_splits_apart(tmp_path, keys, where):
    stored = dict(zip(keys, (IMAGES[:9], LABELS[:9], IMAGES[9:], LABELS[9:]), strict=True))
    if where == "npy":
        for key, array in stored.items():
            np.save(tmp_path / f"{key}.npy", array)
    else:
        np.savez(tmp_path / "digits.npz", **stored)
    splits = data.open_data(tmp_path / "digits.npz" if where == "file" else tmp_path)
    assert_holds(splits.whole, IMAGES[:9], LABELS[:9], "012")
    assert_holds(splits.test, IMAGES[9:], LABELS[9:], "012")


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_floats_stay_exact(tmp_path, order):
    np.savez(tmp_path / "a.npz", images=FLOATS.transpose(order), labels=LABELS)
    source = data.open_source(tmp_path / "a.npz")
    assert np.array_equal(tensors(source, data.default_preprocess(source))[0], FLOATS)
    for second in (None, data.arrays(IMAGES, LABELS)):
        batch = next(data.Loader(source, 4, second=second).batches(positions=True))
        both = np.concatenate([FLOATS, IMAGES.transpose(0, 3, 1, 2) / np.float32(255)])
        assert np.array_equal(batch.x, both[batch.position])


def test_floats_are_resized_as_torch_does_and_not_rounded():
    preprocess = data.Preprocess(size=(5, 5), interpolation="bilinear")
    x = torch.from_numpy(FLOATS)
    expected = torch.nn.functional.interpolate(x, 5, mode="bilinear", antialias=True)
    assert np.allclose(tensors(data.arrays(x, LABELS), preprocess)[0], expected, atol=1e-6)


def test_a_float_just_outside_the_range_is_moved_to_it():
    x = np.array([-3e-8, 0.5, 1 + 1e-7], np.float32).reshape(3, 1, 1)
    grey = data.Preprocess(channels=1)
    assert tensors(data.arrays(x, [0, 1, 0]), grey)[0].ravel().tolist() == [0, 0.5, 1]


def table(heading, line, end="\n"):
    lines = [line.format(i=i, name=NAMES[k], hot=",".join(map(str, np.eye(3, dtype=int)[k])))
             for i, k in enumerate(LABELS)]  # fmt: skip
    return end.join([*heading, *lines, ""])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", table(["file,label"], "images/{i:03}.png,{name}")),
        ("labels.csv", table(["\ufeffLabel; File Name"], " {name} ;{i:03}.png", "\r\n")),
        ("labels.CSV", table(["My photos,,", "", ",id,breed"], "{i},{i:03},{name}")),
        ("labels.csv", table(["id,image,size,class"], '{i},"images\\{i:03}.PNG","1,5",{name}')),
        ("labels.csv", table([], "/elsewhere/images/{i:03}.png,{name}")),
        ("labels.csv", table(["filename, ant, bee, cat"], "{i:03}.png,{hot}")),
        ("labels.tsv", table(["path\tcategory"], "./images/{i:03}.png\t{name}")),
        ("list.txt", table([], "{i:03}.png {name}")),
    ],
    ids=range(8),
)
def test_a_table_of_files_and_labels_loads(tmp_path, name, text):
    write_flat(tmp_path / "images")
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "README.txt").write_text("Photos of animals.\nUse them freely.\n")
    assert_holds(data.open_source(tmp_path / name))
    assert_holds(data.open_source(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\n000.png,ant\ngone.png,bee\n", "Line 3 .* 'gone.png', which is not in"),
        ("file,label\n000.png,ant\n000.png,bee\n", "Line 3 .* an earlier line gives it 'ant'"),
        ("file,colour,shape\n000.png,red,round\n", "a column of labels"),
        ("file,ant,bee\n000.png,1,1\n", "several classes"),
        ("file,label,split\n000.png,ant,dev\n", "Line 2 .* the split 'dev'"),
        ("file,split\n000.png,train\n", "a column of labels"),
        ("file,label\n000.png,0.25\n", "whole numbers"),
    ],
)
def test_a_wrong_table_is_refused_with_its_line(tmp_path, text, message):
    write_flat(tmp_path / "images")
    (tmp_path / "labels.csv").write_text(text)
    for source in (tmp_path, tmp_path / "labels.csv"):
        with pytest.raises(InputError, match=message):
            data.open_source(source)


def test_cells_that_are_not_labels_are_reported(tmp_path):
    write_flat(tmp_path / "images")
    (tmp_path / "a.csv").write_text("id,label\n000,2.0\n001,\n002,NaN\n003,0\n")
    source = data.open_source(tmp_path)
    assert source.labels.tolist() == [2, 0] and "2 images with no label" in source.warnings[0]
    (tmp_path / "a.csv").write_text("id,label\n000,1\n001,#DIV/0!\n002,0\n")
    with pytest.raises(InputError, match=r"apart from '#DIV/0!'.*label_names=true"):
        data.open_source(tmp_path)
    assert data.open_source(tmp_path, read="label_names=true").classes == ("#DIV/0!", "0", "1")


def test_a_competitions_folder_loads_without_its_unlabelled_images(tmp_path):
    write_flat(tmp_path / "train_images")
    write_flat(tmp_path / "test_images", toys.images(4, 1)[0])
    (tmp_path / "train.csv").write_text(table(["id,label"], "{i:03},{name}"))
    (tmp_path / "test.csv").write_text("id\n000\n001\n")
    (tmp_path / "sample_submission.csv").write_text("id,label\n000,ant\n001,ant\n")
    splits = data.open_data(tmp_path)
    assert_holds(splits.whole)
    assert splits.test is None and "test_images/" in splits.train.warnings[0]


def test_the_folders_in_a_table_may_give_the_splits(tmp_path):
    write_flat(tmp_path / "train")
    write_flat(tmp_path / "test")
    rows = [f"{'train' if i < 9 else 'test'}/{i:03}.png,{k}" for i, k in enumerate(LABELS)]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    splits = data.open_data(tmp_path)
    assert_holds(splits.test, IMAGES[9:], LABELS[9:], "012")
    assert len(splits.whole) == 9 and not splits.train.warnings


def test_a_table_may_give_the_splits(tmp_path):
    write_flat(tmp_path / "images")
    rows = [f"{i:03}.png,{k},{'Train' if i < 9 else 'test'}" for i, k in enumerate(LABELS)]
    (tmp_path / "all.csv").write_text("\n".join(["file,label,split", *rows]))
    assert_holds(data.open_test(tmp_path), IMAGES[9:], LABELS[9:], "012")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainingSet", "TestSet"),
        ("archive/Training Data", "archive/test"),
        ("train/images", "test/images"),
        ("train", "test_set"),
    ],
)
def test_splits_are_found_under_other_names(tmp_path, train, test):
    toys.write_folders(tmp_path / train, 12)
    toys.write_folders(tmp_path / test, 6, seed=1)
    for other in ("seg_pred", "figures") if "seg" in train else ():
        write_flat(tmp_path / other)
    splits = data.open_data(tmp_path)
    assert_holds(splits.whole)
    assert_holds(splits.test, *toys.images(6, 1))


@pytest.mark.parametrize(
    "names",
    [("bus", "car", "train"), ("test", "train", "van"), ("bullet_train", "cat", "test_tube")],
)
def test_a_class_may_have_the_name_of_a_split(tmp_path, names):
    assert_holds(data.open_source(toys.write_folders(tmp_path / "a", 12, names=names)), names=names)
    (tmp_path / "a" / names[2] / "more").mkdir()
    (tmp_path / "a" / names[2] / "002.png").rename(tmp_path / "a" / names[2] / "more" / "002.png")
    assert_holds(data.open_source(tmp_path / "a"), names=names)
    toys.write_folders(tmp_path / "b" / "train", 12, names=names)
    assert_holds(data.open_source(tmp_path / "b"), names=names)


def test_flat_splits_are_never_taken_for_two_classes(tmp_path):
    write_flat(tmp_path / "seg_train")
    write_flat(tmp_path / "seg_test")
    with pytest.raises(InputError, match="have no labels"):
        data.open_data(tmp_path)


def test_a_flat_test_folder_is_left_out_with_a_note(tmp_path, caplog):
    toys.write_folders(tmp_path / "train", 12)
    write_flat(tmp_path / "test")
    splits = data.open_data(tmp_path)
    assert splits.test is None and len(splits.whole) == 12
    assert caplog.text.count("Left out the images in test/") == 1


def test_tiny_imagenet_loads_as_it_unpacks(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    toys.write_folders(root / "train", 12, names=[f"{name}/images" for name in NAMES])
    (root / "train" / "ant" / "ant_boxes.txt").write_text("000.png\t0\t0\t7\t7\n")
    write_flat(root / "val" / "images", IMAGES)
    (root / "val" / "val_annotations.txt").write_text(table([], "{i:03}.png\t{name}\t0\t1\t7\t7"))
    write_flat(root / "test" / "images")
    (root / "wnids.txt").write_text("ant\nbee\ncat\n")
    (root / "words.txt").write_text("ant\temmet, pismire\nbee\tbee\n")
    for source in (root, tmp_path):
        splits, test = data.open_data(source), data.open_test(source)
        for each in (splits.whole, splits.val, test):
            assert_holds(each)
        assert splits.test is None and test.split == "val" and "test/" in test.warnings[0]


def test_whatever_pillow_reads_loads_and_other_files_are_counted(tmp_path):
    names = {"a.qoi": "QOI", "b.tga": "TGA", "c": "PNG", "d.download": "BMP", "e.pcx": "PCX"}
    Image.init()  # Older releases of Pillow cannot write QOI or AVIF.
    names = {name: kind for name, kind in {**names, "f.avif": "AVIF"}.items() if kind in Image.SAVE}
    (tmp_path / "one").mkdir()
    for name, kind in names.items():
        Image.new("RGB", (8, 8), (200, 100, 50)).save(tmp_path / "one" / name, kind)
    for name in ("clip.mp4", "notes.txt", "figure.eps"):
        (tmp_path / "one" / name).write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n")
    source = data.open_source(tmp_path)
    x = tensors(source)[0].astype(int)
    assert len(x) == len(names) and np.abs(x[:, :, 4, 4] - (200, 100, 50)).max() <= 3
    assert "Left out 3 files" in source.warnings[0]


def test_classes_with_no_training_images_are_named():
    assert not data.open_data((IMAGES, LABELS)).train.warnings
    assert "no training images: 1, 3" in data.open_data((IMAGES, LABELS * 2)).train.warnings[0]


@pytest.mark.parametrize(
    ("counts", "size", "expected"),
    [([40] * 4, None, [4] * 4), ([100, 50, 10], 16, [10, 5, 1]), ([1, 1, 18], 17, [0, 0, 17])],
)
def test_a_stratified_split_gives_each_class_its_share(counts, size, expected):
    labels = np.repeat(np.arange(len(counts)), counts)
    given = np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1), labels
    splits = data.open_data(given, val_size=size)
    assert np.bincount(splits.val.labels, minlength=len(counts)).tolist() == expected
    again = data.open_test(given, held_out=True, val_size=size)
    train, val, test = (tensors(s)[0][:, 0, 0, 0].tolist() for s in (*splits[:2], again))
    assert sorted(train + val) == list(range(len(labels))) and val == test


def test_the_plain_split_is_the_one_that_stored_runs_have():
    given = np.arange(100, dtype=np.uint8).reshape(-1, 1, 1), np.arange(100) % 4
    held = data.open_data(given, stratified=False).val
    assert tensors(held)[0][:, 0, 0, 0].tolist() == [18, 45, 17, 28, 95, 2, 84, 10, 24, 50]


def test_a_validation_split_can_be_kept_for_testing(tmp_path):
    toys.write_folders(tmp_path / "train", 30)
    toys.write_folders(tmp_path / "val", 12)
    splits = data.open_data(tmp_path, hold_out=True)
    assert (len(splits.train), len(splits.val), splits.val.split) == (27, 3, "held-out")
    assert_holds(splits.test)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("shape", "fraction"),
    [((50, 71), 0.875), ((93, 40), 1.0), ((9, 10), 0.95), ((50, 53), 1.15), ((71, 50), 1.3)],
)
def test_each_crop_mode_is_timms(mode, shape, fraction):
    from timm.data import create_transform

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8))
    mean, common = (0.485, 0.456, 0.406), {"interpolation": "bicubic"}
    theirs = create_transform(
        28, crop_pct=fraction, crop_mode=mode, mean=mean, normalize=False, **common
    )
    options = data.transforms.preprocess.crop_options(mode, mean)
    ours = data.Preprocess(size=(28, 28), crop_fraction=fraction, **common, **options)
    assert np.array_equal(ours(image), theirs(image).permute(1, 2, 0))
