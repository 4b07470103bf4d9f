import gzip
import io
import json
import os
import pickle
import struct
import sys
import tarfile
import zlib

import numpy as np
import pytest
import toys
from PIL import Image
from toys import assert_same_run, interrupted_at

from fnrobust import InputError, data

NAMES = ("ant", "bee", "cat")


def pixels(source):
    return np.stack([np.asarray(source.read(i)) for i in range(len(source))])


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def write(kind, folders, root, cli):
    """The images of some class folders in another format, losslessly."""
    source = data.open_source(folders)
    images, labels = [source.read(i) for i in range(len(source))], source.labels.tolist()
    root.mkdir()
    if kind == "npz":
        np.savez(root / "all.npz", image=pixels(source), label=labels, classes=NAMES)
    elif kind == "beton":
        assert cli("pack", folders, root / "all.beton").status == 0
    elif kind == "shards":
        (root / "classes.txt").write_text("\n".join(NAMES))
        for shard, rows in enumerate(np.array_split(range(len(source)), 2)):
            with tarfile.open(root / f"part-{shard}.tar", "w") as archive:
                for i in rows:
                    for name, content in (
                        (f"{i}.png", png(images[i])),
                        (f"{i}.cls", b"%d" % labels[i]),
                    ):
                        member = tarfile.TarInfo(name)
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))
        return root / "part-{0..1}.tar"
    else:
        import datasets

        features = datasets.Features(
            image=datasets.Image(), label=datasets.ClassLabel(names=list(NAMES))
        )
        table = datasets.Dataset.from_dict({"image": images, "label": labels}, features)
        table.to_parquet(root / "all.parquet") if kind == "parquet" else table.save_to_disk(root)
    return root


@pytest.mark.parametrize(
    "kind",
    [
        "npz",
        *[pytest.param(k, marks=pytest.mark.slow) for k in ("beton", "shards", "parquet", "arrow")],
    ],
)
def test_every_format_trains_resumes_and_evaluates_as_class_folders_do(
    cli, train, tmp_path, monkeypatch, kind
):
    folders = toys.write_folders(tmp_path / "folders", 60)
    source = write(kind, folders, tmp_path / kind, cli)
    augment = {"augment__resized_crop": "true", "augment__policy": "randaugment"}
    whole = train(out="whole", data__source=folders, data__workers=1, **augment).path
    with interrupted_at(monkeypatch, 4):
        assert train(data__source=source, **augment).status == 130
    assert_same_run(train("--resume", data__source=source, data__workers=3, **augment).path, whole)
    reports = []
    cli("export", whole, "--out", tmp_path / "w")
    for each in (folders, source):
        given = [
            "small-cnn",
            "--weights",
            tmp_path / "w" / "weights.pt",
            "--data",
            each,
            "--suite=pgd",
        ]
        assert cli("evaluate", *given, "--json", tmp_path / "r.json").status == 0
        reports.append(json.loads((tmp_path / "r.json").read_text())["examples"])
    assert reports[0] == reports[1] and len(reports[0]["labels"]) == 60


@pytest.mark.slow
def test_ffcv_reads_what_pack_writes_and_the_reverse(cli, toy, tmp_path):
    import ffcv

    source = data.open_source(toy, "test")
    assert (
        cli("pack", toy, tmp_path).status == 0
        and "already exists" in cli("pack", toy, tmp_path).err
    )
    ((x, y),) = ffcv.Loader(str(tmp_path / "test.beton"), 24, 1, drop_last=False)
    assert np.array_equal(x, pixels(source)) and np.array_equal(y.flatten(), source.labels)
    flat = [(np.full((9, 7, 3), (200, 10 * i, 30), np.uint8), i) for i in range(5)]
    fields = {
        "image": ffcv.fields.RGBImageField("jpg", jpeg_quality=100),
        "label": ffcv.fields.IntField(),
    }
    ffcv.DatasetWriter(str(tmp_path / "theirs.beton"), fields, num_workers=1).from_indexed_dataset(
        flat
    )
    theirs = data.open_source(tmp_path / "theirs.beton")
    assert np.abs(pixels(theirs).astype(int) - [image for image, _ in flat]).max() <= 2
    (tmp_path / "cut.beton").write_bytes((tmp_path / "test.beton").read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        data.open_source(tmp_path / "cut.beton")


@pytest.mark.slow
def test_a_failed_pack_leaves_nothing(cli, tmp_path):
    (toys.write_folders(tmp_path / "images") / "cat" / "023.png").write_bytes(b"broken")
    result = cli("pack", tmp_path / "images", tmp_path / "out" / "a.beton")
    assert result.status == 2 and "023.png" in result.err and not list((tmp_path / "out").iterdir())


def test_a_missing_extra_gives_the_command_that_installs_it(cli, toy, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ffcv", None)
    assert "pip install 'fnrobust[ffcv]'" in cli("pack", toy, tmp_path).err


def test_splits_are_matched_by_name_and_strays_are_ignored(tmp_path):
    toys.write_folders(tmp_path / "Train")
    toys.write_folders(tmp_path / "validation", names=("cat", "cat", "bee"))
    toys.write_folders(tmp_path / "Train" / ".ipynb_checkpoints")
    for stray in ("notes.txt", "ant/Thumbs.db", "ant/._000.png"):
        (tmp_path / "Train" / stray).touch()
    splits = data.open_data(tmp_path)
    assert splits.classes == NAMES and len(splits.train) == 24
    assert np.bincount(splits.val.labels).tolist() == [0, 8, 16]
    toys.write_folders(tmp_path / "test", names=("ant", "bee", "dog"))
    with pytest.raises(InputError, match="unknown class 'dog'"):
        data.open_data(tmp_path)


@pytest.mark.parametrize(
    ("image", "name", "kind", "colour"),
    [
        (Image.new("L", (4, 4), 90), "a.PNG", "PNG", (90, 90, 90)),
        (Image.new("CMYK", (4, 4), (255, 0, 255, 0)), "a.tif", "TIFF", (0, 255, 0)),
        (Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), "a.gif", "GIF", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (1, 2, 3, 255)), "a.JPEG", "PNG", (1, 2, 3)),
        (Image.new("I;16", (4, 4), 128 * 257), "a.png", "PNG", (128, 128, 128)),
    ],
)
def test_images_of_any_mode_load_to_the_right_values(tmp_path, image, name, kind, colour):
    (tmp_path / "one").mkdir()
    image.save(tmp_path / "one" / name, kind)
    (batch,) = data.eval_batches(data.open_source(tmp_path), data.Preprocess(), 1)
    assert tuple(batch.x[0, :, 0, 0].tolist()) == colour


def test_a_damaged_image_is_named_and_only_training_may_skip_it(cli, train, trained, tmp_path):
    folders = toys.write_folders(tmp_path / "data" / "train", 48)
    toys.write_folders(tmp_path / "data" / "val", 6)
    (folders / "ant" / "003.png").write_bytes((folders / "ant" / "003.png").read_bytes()[:80])
    failed = train(data__source=folders.parent)
    assert failed.status == 2 and "ant/003.png" in failed.err
    skipping = train("--resume", data__source=folders.parent, data__skip_unreadable="true")
    assert toys.rows(skipping.path)[-1]["skipped_images"] == 1
    assert "ant/003.png" in cli("evaluate", skipping.path, "--data", folders).err


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    content = bytearray(png(Image.new("L", (1, 1))))
    content[16:24] = struct.pack(">II", 9000, 9000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "one").mkdir()
    (tmp_path / "one" / "big.png").write_bytes(content)
    with pytest.raises(InputError, match=r"big\.png.*80,000,000 pixels"):
        data.default_preprocess(data.open_source(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x / 64 - 2, y), "normalised"),
        (lambda x, y: (x / 2, y), "Divide"),
        (lambda x, y: (x * np.nan, y), "not finite"),
        (lambda x, y: (x[..., :2], y), "1 or 3 channels"),
        (lambda x, y: (x, np.full((20, 2), 0.5)), "single 1"),
        (lambda x, y: (x[:0], y[:0]), "empty"),
        (lambda x, y: (x, y - 1), "run from -1"),
        (lambda x, y: (x, y[1:]), "20 images but 19 labels"),
        (lambda x, y: (x, y * 0), "only one class"),
        (lambda x, y: (x, y.astype(object)), "Cannot read"),
    ],
)
def test_bad_arrays_are_named(tmp_path, change, message):
    images, labels = change(*toys.images(20))
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    with pytest.raises(InputError, match=message):
        data.open_data(tmp_path / "a.npz")


@pytest.mark.parametrize("floats", [False, True])
def test_large_arrays_are_read_from_disk(tmp_path, monkeypatch, floats):
    images, labels = toys.images(20)
    images = images / np.float32(256) if floats else images
    stored = np.ascontiguousarray(images.transpose(0, 3, 1, 2)) if floats else images
    np.savez(tmp_path / "a.npz", images=stored, labels=labels)
    monkeypatch.setattr(data.formats.npz, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(data.formats.npz, "_COMPRESSED_BYTES", labels.nbytes)
    assert np.array_equal(
        data.open_source(tmp_path / "a.npz").take(np.array([7, 2])), images[[7, 2]]
    )


def test_a_list_of_files_and_a_limit_choose_the_examples(tmp_path):
    folders = toys.write_folders(tmp_path / "images")
    (tmp_path / "list.txt").write_text("cat/005.png\r\n000.png\r\n")
    assert data.open_test(folders, files=tmp_path / "list.txt").labels.tolist() == [2, 0]
    assert data.open_test(folders, limit=6).labels.tolist() == [0, 0, 1, 1, 2, 2]


def test_mnist_and_cifar_open_by_name_and_from_their_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("FNROBUST_DATA", str(tmp_path))
    images, labels = toys.images(6, side=32)
    grey, planes = images[..., 0], images.transpose(0, 3, 1, 2).reshape(6, -1)
    files = {
        "fashion-mnist/train-images-idx3-ubyte.gz": gzip.compress(
            struct.pack(">4I", 2051, 6, 32, 32) + grey.tobytes()
        ),
        "fashion-mnist/train-labels-idx1-ubyte": struct.pack(">2I", 2049, 6)
        + bytes(labels.tolist()),
        "cifar10/cifar-10-batches-bin/data_batch_1.bin": np.c_[labels, planes]
        .astype(np.uint8)
        .tobytes(),
        "cifar100/train": pickle.dumps({b"data": planes, b"fine_labels": labels.tolist()}, 2),
        "bad/data_batch_1": pickle.dumps(os.getcwd),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for name, expected in (
        ("Fashion_MNIST", grey),
        ("CIFAR-10", images),
        (tmp_path / "cifar100", images),
    ):
        source = data.open_source(name)
        assert np.array_equal(pixels(source), expected) and np.array_equal(source.labels, labels)
    assert data.open_source("fashion-mnist").classes[1] == "Trouser"
    with pytest.raises(InputError, match="would run code"):
        data.open_source(tmp_path / "bad")
