"""Data that could be read in two ways is refused, and `read` says which is meant."""

import struct
import zlib

import numpy as np
import pytest
import scipy.io
import torch
import toys
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import fnrobust
from fnrobust import InputError, attacks, config, data, runs

LABELS = np.arange(30) % 10
IMAGES = (LABELS[:, None, None] * 25 + np.arange(16).reshape(4, 4) % 3).astype(np.uint8)
X, Y = torch.from_numpy(IMAGES)[:, None].float(), torch.from_numpy(LABELS)


def of_bytes(x, classes=10):
    """Right on every image above, if it gets them from 0 to 255."""
    return -((x.mean((1, 2, 3))[:, None] / 25 - torch.arange(classes)) ** 2)


def model(x):
    return of_bytes(255 * x)


def correct(source, subject=model, **more):
    return fnrobust.evaluate(subject, source, suite="clean", device="cpu", **more).clean_correct


def pixels(source):
    return np.stack([np.asarray(source.read(i)) for i in range(len(source))])


def table(folder, heading, line, name="labels.csv"):
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for i, image in enumerate(IMAGES):
        Image.fromarray(image).save(folder / "images" / f"id{i}.png")
    rows = [line.format(i=i, y=y, next=y + 1, other=(y + 3) % 10) for i, y in enumerate(LABELS)]
    (folder / name).write_text("\n".join([heading, *rows]))
    return folder / name


@pytest.mark.parametrize(
    "given",
    [
        (X, Y),
        (X.numpy(), LABELS),
        ((X + 0.5).double(), Y),
        Subset(TensorDataset(X, Y), range(30)),
        [(X, Y)],
    ],
    ids=range(5),
)
def test_floats_up_to_255_are_refused_until_their_range_is_given(given):
    with pytest.raises(InputError, match=r"Divide them.*pixel_max=255.*255 \* x.*box"):
        correct(given, of_bytes)
    assert correct(given, read={"pixel_max": 255}) == 30


def test_each_remedy_for_a_model_that_takes_up_to_255_gives_the_same_figures():
    class OfBytes(torch.nn.Module):
        def forward(self, x):
            return of_bytes(x)

    options = {"suite": "pgd", "device": "cpu"}
    for eps, robust in [(8, 30), (16, 0)]:
        reports = [
            fnrobust.evaluate(model, (X / 255, Y), eps=eps / 255, **options),
            fnrobust.evaluate(of_bytes, (X, Y), norm=attacks.linf(eps, box=(0, 255)), **options),
            fnrobust.evaluate(
                OfBytes(),
                (X, Y),
                eps=eps / 255,
                read="pixel_max=255",
                normalization="0/0.00392157",
                **options,
            ),
        ]
        assert {(each.clean_correct, each.robust_correct) for each in reports} == {(30, robust)}


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 1), (np.int64, 1), (np.uint16, 4095)])
def test_whole_numbers_of_another_range_are_scaled_as_stated(dtype, white):
    given = ((IMAGES % 2).astype(dtype) * white, LABELS)
    with pytest.raises(InputError, match=f"pixel_max={white} "):
        data.open_source(given)
    assert np.array_equal(
        pixels(data.open_source(given, read={"pixel_max": white})), IMAGES % 2 * 255
    )


def write_colour_png(path, values):
    """Pillow cannot write 16-bit colours."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


@pytest.mark.parametrize("kind", ["png", "tif", "colour"])
def test_twelve_bits_in_sixteen_are_refused_until_their_depth_is_given(tmp_path, kind):
    values, expected = np.array([[0, 1365, 4095]], np.uint16), np.array([[0, 85, 255]])
    (tmp_path / "one").mkdir()
    if kind == "colour":
        values, expected = values[None], expected[None]
        write_colour_png(tmp_path / "one" / "a.png", values)
    else:
        Image.fromarray(values).save(tmp_path / "one" / f"a.{kind}")
    with pytest.raises(InputError, match=r"pixel_max=4095.*pixel_max=65535"):
        data.open_test(tmp_path)
    stated, dark = (data.open_test(tmp_path, read={"pixel_max": m}) for m in (4095, 65535))
    assert np.array_equal(pixels(stated)[0], expected) and pixels(dark).max() == 15
    assert data.digest(stated) != data.digest(dark)
    with pytest.raises(InputError, match="not from 0"):
        data.default_preprocess(data.open_test(tmp_path, read={"pixel_max": 1023}))


@pytest.mark.parametrize(
    ("heading", "line", "named", "read"),
    [
        (
            "filename,true_label,target",
            "id{i}.png,{y},{other}",
            "'true_label' or 'target'",
            "label=true_label",
        ),
        (
            "file,targeted_label,label",
            "id{i}.png,{other},{y}",
            "'targeted_label' or 'label'",
            "label=LABEL",
        ),
        ("file,digit,target", "id{i}.png,{y},{other}", "'digit' or 'target'", "label=digit"),
        ("mask,photo,label", "m{i}.png,id{i}.png,{y}", "'mask' or 'photo'", "image=photo"),
        ("", "id{i}.png,{other},{y}", "label=2", "label=3"),
        (
            "ImageId,URL,x1,y1,TrueLabel,TargetClass,Title",
            'id{i},https://example.org/{i}_o.jpg,0,0,{next},{other},"A, B"',
            "'TrueLabel' or 'TargetClass'",
            "label=TrueLabel",
        ),
    ],
    ids=range(6),
)
def test_a_table_with_two_readings_loads_once_its_columns_are_named(
    tmp_path, heading, line, named, read
):
    path = table(tmp_path, heading, line)
    for source in (path, tmp_path):
        with pytest.raises(InputError, match=named):
            data.open_test(source)
        assert correct(source, read=read) == 30
    with pytest.raises(InputError, match="no single column or array 'lable'"):
        data.open_test(path, read=["label=lable", "image=1"])


@pytest.mark.parametrize(
    "stored", [{"labels": LABELS, "targets": LABELS[::-1]}, {"y": LABELS, "y_target": LABELS[::-1]}]
)
def test_arrays_and_dictionaries_with_two_sets_of_labels_are_refused(tmp_path, stored):
    np.savez(tmp_path / "a.npz", images=IMAGES, **stored)
    for source in (tmp_path / "a.npz", {"images": IMAGES, **stored}):
        with pytest.raises(InputError, match="could be"):
            data.open_test(source)
        assert correct(source, read={"label": next(iter(stored))}) == 30


def test_the_first_word_before_a_box_is_the_class(tmp_path):
    path = table(tmp_path, "ImageId,PredictionString", "id{i},n0{y} {i} 2 30 40 n0{y} 1 1 9 9 ")
    source = data.open_source(path)
    assert source.classes[:2] == ("n00", "n01") and np.array_equal(source.labels, LABELS)


def write_pixels(path, heading, rows, mark=","):
    path.write_text(
        "\n".join(mark.join(map(str, row)) for row in [*filter(None, [heading]), *rows])
    )


FLAT, HEADINGS = IMAGES.reshape(30, 16), [f"pixel{i}" for i in range(16)]


@pytest.mark.parametrize(
    ("heading", "rows", "read"),
    [
        (["label", *HEADINGS], np.c_[LABELS, FLAT], None),
        (["id", *HEADINGS, "Label"], np.c_[range(30), FLAT / 255, LABELS], None),
        (
            ["label", *(f"{i // 4 + 1}x{i % 4 + 1}" for i in range(16))],
            np.c_[LABELS, FLAT * 1.0],
            None,
        ),
        (["label", *HEADINGS[::-1]], np.c_[LABELS, FLAT[:, ::-1]], None),
        (None, np.c_[FLAT, LABELS], "label=17"),
    ],
    ids=range(5),
)
def test_a_table_of_pixels_loads(tmp_path, heading, rows, read):
    write_pixels(tmp_path / "train.csv", heading, rows)
    write_pixels(tmp_path / "test.csv", HEADINGS, FLAT)
    splits = data.open_data(tmp_path, read=read)
    assert np.array_equal(pixels(splits.whole), IMAGES) and np.array_equal(
        splits.whole.labels, LABELS
    )
    assert splits.test is None
    if read:
        with pytest.raises(InputError, match="column 1 or in column 17"):
            data.open_source(tmp_path / "train.csv")


def test_the_order_of_the_colours_in_a_row_is_asked_for(tmp_path):
    images, labels = toys.images(6)
    planes = images.transpose(0, 3, 1, 2).reshape(6, -1)
    write_pixels(tmp_path / "a.csv", ["label", *range(192)], np.c_[labels, planes], ";")
    with pytest.raises(InputError, match=r"8x8x3.* or 3x8x8"):
        data.open_source(tmp_path)
    assert np.array_equal(pixels(data.open_source(tmp_path, read="shape=3x8x8")), images)


def test_svhn_loads_with_ten_as_the_digit_zero(tmp_path):
    colour = np.stack([IMAGES, IMAGES // 2, IMAGES // 3], 3)
    stored = {"X": colour.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
    for split in ("train", "test", "extra"):
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", stored)
    splits = data.open_data(tmp_path)
    for source in (splits.whole, splits.test, data.open_test(tmp_path / "extra_32x32.mat")):
        assert np.array_equal(pixels(source), colour) and np.array_equal(source.labels, LABELS)


def test_another_mat_file_counts_its_labels_from_one(tmp_path):
    colour = np.stack([IMAGES] * 3, 3).transpose(1, 2, 3, 0)
    scipy.io.savemat(tmp_path / "mine.mat", {"X": colour, "y": LABELS + 1})
    assert np.array_equal(data.open_test(tmp_path / "mine.mat").labels, LABELS)


def test_a_count_beside_the_labels_is_no_rival_to_them(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=LABELS, num_labels=10)
    assert np.array_equal(data.open_test(tmp_path / "a.npz").labels, LABELS)


def test_labels_from_one_are_as_many_classes_in_every_split():
    class Flow(IterableDataset):
        def __iter__(self):
            return zip(X / 255, Y + 1, strict=True)

    test = (IMAGES[3:9], LABELS[3:9] + 1)
    for train in ((IMAGES, LABELS + 1), DataLoader(Flow(), 4)):
        splits = data.open_data(given := {"train": train, "test": test})
        assert splits.classes == tuple(map(str, range(1, 11))) and not splits.train.warnings
        assert (
            splits.test.labels.tolist() == data.open_test(given).labels.tolist() == [*range(3, 9)]
        )
        for batch in (
            next(data.Loader(splits.train, 20).batches()),
            *data.eval_batches(splits.val, data.Preprocess(channels=1), 9),
        ):
            x = batch.x if batch.x.dtype == torch.uint8 else batch.x * 255
            assert torch.equal(of_bytes(x.float()).argmax(1), batch.y)
    assert (
        len(data.open_data({"train": (IMAGES, LABELS + 1), "test": (IMAGES, LABELS)}).classes) == 11
    )
    assert len(data.open_data((IMAGES, LABELS + 1), read="first_label=0").classes) == 11


def test_a_models_outputs_tell_whether_labels_count_from_one(tmp_path):
    assert correct((IMAGES, LABELS + 1)) == 30 and correct((IMAGES, LABELS + 1), limit=3) == 3
    assert correct((IMAGES[LABELS > 0], LABELS[LABELS > 0])) == 27
    with pytest.raises(InputError, match="first_label=1"):
        correct((IMAGES[LABELS > 0], LABELS[LABELS > 0] + 1))
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=LABELS + 1)
    with pytest.raises(InputError, match=r"0 of 30 images right, but 30 .* counted from 1"):
        correct(tmp_path / "a.npz", lambda x: of_bytes(255 * x, 20))
    assert correct(tmp_path / "a.npz", lambda x: of_bytes(255 * x, 20), read="first_label=1") == 30
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=np.where(LABELS, LABELS, 10))
    with pytest.raises(InputError, match="with 10 for class 0"):
        correct(tmp_path / "a.npz")


@pytest.mark.parametrize("kind", ["npz", pytest.param("parquet", marks=pytest.mark.slow)])
def test_a_split_whose_labels_are_withheld_is_left_out(tmp_path, kind):
    for split, labels in [("train", LABELS), ("validation", LABELS), ("test", LABELS * 0 - 1)]:
        if kind == "npz":
            np.savez(tmp_path / f"{split}.npz", images=IMAGES, labels=labels)
            continue
        import datasets

        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
        columns = {"image": [Image.fromarray(each) for each in IMAGES], "label": labels.tolist()}
        datasets.Dataset.from_dict(columns, features).to_parquet(
            tmp_path / f"{split}-00000.parquet"
        )
    splits = data.open_data(tmp_path)
    assert splits.test is None and "Left out the test split" in splits.train.warnings[0]
    assert correct(tmp_path) == 30 and list(fnrobust.info(tmp_path).splits) == ["train", "val"]


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("odd", ["000.png", "001.png"])
def test_one_odd_file_changes_no_other_image(tmp_path, size, odd):
    folder = toys.write_folders(tmp_path / "a", 150)

    def prepared():
        report = fnrobust.evaluate(lambda x: x.mean((2, 3)), folder, suite="clean", size=size)
        section = config.load(None, {"data.size": size or "auto"}).data
        return report.x_adv, config.building.data.preprocess_of(
            section, data.open_source(folder), None
        )

    before, of_training = prepared()
    path = next(folder.glob(f"*/{odd}"))
    Image.open(path).resize((16, 16)).save(path)
    after, of_training_now = prepared()
    assert (before != after).flatten(1).any(1).sum() == 1 and of_training == of_training_now


def test_a_run_remembers_how_its_files_are_read(cli, train, tmp_path):
    heading, line = "filename,true_label,target", "id{i}.png,{next},{other}"
    path, other = (table(tmp_path / name, heading, line) for name in "ab")
    refused = train(data__source=path)
    assert refused.status == 2 and "--read label=true_label" in refused.err
    run = train("--read", "label=true_label", data__source=path, train__epochs=1).path
    assert len(runs.load_checkpoint(run / "last.safetensors").classes) == 10
    held_out = data.open_test(path, held_out=True, read="label=true_label").labels.tolist()
    assert fnrobust.evaluate(run, suite="clean").examples["labels"] == held_out
    labels = fnrobust.evaluate(run, {"test": other}, suite="clean").examples["labels"]
    assert labels == LABELS.tolist()
    for command in (
        ["info"],
        ["compare", run, run / "last.safetensors", "--suite=clean", "--data"],
    ):
        assert cli(*command, other, "--read", "label=true_label").status == 0
        assert "'lable'" in cli(*command, other, "--read", "label=lable").err


def test_a_run_that_guessed_is_read_as_it_was(train, tmp_path):
    path = table(tmp_path / "a", "filename,true_label,target", "id{i}.png,{y},{next}")
    run = train(data__source=path, data__guess="true", train__epochs=1).path
    checkpoint = runs.load_checkpoint(run / "last.safetensors")
    assert "read" not in checkpoint.info["data"] and len(checkpoint.classes) == 11
    held_out = data.open_test((IMAGES, LABELS), held_out=True).labels + 1
    assert fnrobust.evaluate(run, suite="clean").examples["labels"] == held_out.tolist()


@pytest.mark.parametrize(
    ("read", "message"),
    [
        ("lable=x", "Did you mean 'label'"),
        ("label", "KEY=VALUE"),
        ({"first_label": 2}, "0 or 1"),
        ({"pixel_max": 0}, "the value of white"),
        ({"pixel_max": 255}, r"in \[0, 1\] already"),
    ],
)
def test_a_wrong_read_is_refused(read, message):
    with pytest.raises(InputError, match=message):
        data.open_source((X / 255, Y), read=read)
