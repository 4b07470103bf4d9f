"""The published layouts, against a loop in plain PyTorch."""

import json
import statistics

import channels
import numpy as np
import pytest
import torch
import toys
from PIL import Image

import fnrobust
from fnrobust import InputError
from fnrobust.commands.cases import _corruptions

PIXELS, LABELS = toys.images(12, 3)
X, Y = channels.tensors(12)
NAMES = {"fog": 0, "gaussian_noise": 1, "spatter": 2}


def corrupted(name, severity):
    """One channel is brightened in some images, and in more at each severity."""
    pixels = PIXELS.copy()
    pixels[: 2 * severity + NAMES[name], :, :, NAMES[name]] = 255
    return pixels


def accuracy(name, severity, limit=None):
    logits = channels.model()(torch.from_numpy(corrupted(name, severity)).permute(0, 3, 1, 2) / 255)
    return (logits.argmax(1) == Y)[:limit].double().mean().item()


@pytest.fixture
def arrays(tmp_path):
    (folder := tmp_path / "CIFAR-C").mkdir()
    np.save(folder / "labels.npy", np.tile(LABELS, 5).astype(np.uint8))
    for name in NAMES:
        np.save(folder / f"{name}.npy", np.concatenate([corrupted(name, s) for s in range(1, 6)]))
    return folder


@pytest.fixture
def folders(tmp_path):
    for name in NAMES:
        for severity in range(1, 6):
            for i, (image, label) in enumerate(zip(corrupted(name, severity), LABELS, strict=True)):
                folder = tmp_path / "ImageNet-C" / "family" / name / str(severity) / str(label)
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{i}.JPEG", "PNG")
    return tmp_path / "ImageNet-C"


def evaluate(folder, **options):
    options = {"suite": "clean", "quiet": True, **options}
    return fnrobust.evaluate(channels.model(), (X, Y), corruptions=folder, **options)


@pytest.mark.parametrize(("layout", "limit"), [("arrays", None), ("arrays", 9), ("folders", None)])
def test_every_figure_is_that_of_a_plain_loop(layout, limit, request):
    # Clean images are cropped here, and the corrupted ones must not be.
    report = evaluate(request.getfixturevalue(layout), limit=limit, crop_fraction=0.2)
    rows = {row["name"]: row for row in report.corruptions["rows"]}
    expected = {name: [accuracy(name, s, limit) for s in range(1, 6)] for name in NAMES}
    assert {n: [s["accuracy"] for s in row["severities"]] for n, row in rows.items()} == expected
    mean = statistics.fmean(expected["fog"] + expected["gaussian_noise"])
    assert report.corruptions["mean_accuracy"] == pytest.approx(mean) != report.clean_accuracy
    assert report.corruptions["extra_mean_accuracy"] == pytest.approx(np.mean(expected["spatter"]))
    assert any("not the published one" in text and "snow" in text for text in report.warnings)
    assert f"{mean:.2%}" in str(report) and report._repr_html_().count(f"{mean:.2%}") == 1


def test_the_command_needs_no_clean_images(cli, arrays, tmp_path):
    (tmp_path / "net.py").write_text(channels.SOURCE)
    flags = "evaluate", "--model", f"{tmp_path}/net.py:make", "--corruptions", arrays
    result = cli(*flags, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    report = json.loads((tmp_path / "r.json").read_text("utf-8"))
    assert report["n"] == 120 and "Clean" not in result.out + (tmp_path / "r.html").read_text(
        "utf-8"
    )
    assert report["clean_accuracy"] == pytest.approx(report["corruptions"]["mean_accuracy"])
    assert "--data" in cli(*flags, "--eps", "0.1").err
    assert "part of the input" in cli(*flags, "--json", arrays / "fog.npy").err


def test_finished_sets_are_not_repeated_after_an_interruption(arrays, monkeypatch):
    expected, real, read = evaluate(arrays).corruptions, _corruptions.data.eval_batches, []

    def counted(*arguments):
        if arguments[2] > 2:  # The probe of the model reads two images.
            read.append(arguments)
        if len(read) == 11 and arguments[2] > 2:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(_corruptions.data, "eval_batches", counted)
    with pytest.raises(KeyboardInterrupt):
        evaluate(arrays)
    assert evaluate(arrays).corruptions == expected and len(read) == 16


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "labels.npy").unlink(), "no labels.npy"),
        (lambda folder: np.save(folder / "fog.npy", PIXELS), "five severities"),
        (lambda folder: np.save(folder / "fog.npy", np.array([print])), "not a whole .npy"),
        (
            lambda folder: (folder / "fog.npy").write_bytes(
                (folder / "fog.npy").read_bytes()[:999]
            ),
            "not a whole .npy",
        ),
        (lambda folder: np.save(folder / "labels.npy", LABELS + 3), "only 3 classes"),
        (lambda folder: [file.unlink() for file in folder.iterdir()], "Found no corruptions"),
        (lambda folder: folder.rename(folder.with_name("moved")), "no folder"),
    ],
)
def test_a_bad_folder_is_refused(arrays, damage, message):
    damage(arrays)
    with pytest.raises(InputError, match=message):
        evaluate(arrays)
