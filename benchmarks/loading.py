"""Images per second of each format, beside torchvision's ImageFolder with Pillow.

All read the same JPEGs of ImageNet's size, on the same cores, and give a bicubic random resized
crop of 224 pixels as uint8. The images are synthetic, with a photograph's spectrum and file size.

The rows against `threads` measure how fast one training process could be fed if it had enough
cores. They take the CPU time of that process alone, in all its threads, for each image. That
includes time with the interpreter's lock released, so `ceiling` (images per second) is a lower
bound. The baseline does the same work in a thread of the training process.
"""

import importlib.util
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from _harness import Row, arguments, interleave, report, row
from PIL import Image

from fnrobust import data

BATCH = 64


def write_images(root: Path, count: int) -> None:
    """Class folders in `root/folders`, and a shard of the same files."""
    generator = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(375)[:, None], np.fft.rfftfreq(500)) + 0.002
    with tarfile.open(root / "shard.tar", "w") as shard:
        for i in range(count):
            noise = np.fft.rfft2(generator.standard_normal((3, 375, 500)))
            planes = np.fft.irfft2(noise / frequency**1.1)
            planes = planes[0] + 0.3 * planes
            pixels = (128 + 50 * planes / planes.std()).clip(0, 255).astype(np.uint8)
            path = root / "folders" / str(i % 2) / f"{i}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.transpose(1, 2, 0)).save(path, quality=90)
            shard.add(path, f"{i}.jpg")
            label = tarfile.TarInfo(f"{i}.cls")
            label.size = 1
            shard.addfile(label, io.BytesIO(str(i % 2).encode()))


def loader_of(source: data.Source) -> data.Loader:
    augment = data.Augment(resized_crop=True)
    return data.Loader(source, BATCH, data.Preprocess(size=(224, 224)), augment)


def ours(loader: data.Loader) -> None:
    assert sum(len(batch.x) for batch in loader.batches()) == len(loader.source)


def image_folder(root: Path) -> torch.utils.data.DataLoader:
    from torchvision import datasets, transforms

    crop = transforms.RandomResizedCrop(224, interpolation=transforms.InterpolationMode.BICUBIC)
    images = datasets.ImageFolder(root, transforms.Compose([crop, transforms.PILToTensor()]))
    workers = min(os.cpu_count() or 1, 16)
    return torch.utils.data.DataLoader(
        images, BATCH, True, num_workers=workers, persistent_workers=True
    )


def feeding(name: str, source: data.Source, batch: int, augment: data.Augment, steps: int) -> Row:
    """The training process's own CPU time for each image, with workers and without."""
    loaders = [data.Loader(source, batch, augment=augment, workers=count) for count in (None, 0)]
    seconds: list[list[float]] = [[], []]
    with loaders[0].keep_workers():
        for turn in range(6):
            # The baseline costs the same for each step, so a few steps measure it.
            for loader, count, own in zip(loaders, (steps, steps // 8), seconds, strict=True):
                start = time.process_time()
                batches = loader.batches(turn * count, (turn + 1) * count, positions=True)
                images = sum(len(each.x) for each in batches)
                own.append((time.process_time() - start) / images)
    mine, threads = (each[1:] for each in seconds)
    return row(name, "threads", ours=mine, theirs=threads, ceiling=1 / statistics.median(mine))


def feeding_rows(folders: data.Source, *, quick: bool) -> list[Row]:
    """The pipeline of the ConvStem recipes, and CIFAR's with RandAugment."""
    heavy = data.Augment(resized_crop=True, flip=0.5, policy="randaugment", fill="black")
    pixels = np.random.default_rng(0).integers(0, 256, (10_000, 32, 32, 3), dtype=np.uint8)
    small = data.arrays(pixels, np.arange(len(pixels)) % 10)
    light, scale = data.Augment(pad=4, flip=0.5, policy="randaugment"), 1 if quick else 2
    return [
        feeding("heavy-224", folders, 80, heavy, 8 * scale),
        feeding("randaugment-32", small, 128, light, 64 * scale),
    ]


def peak_bytes(folders: Path, copies: int) -> int:
    """The peak memory of a new process that reads so many copies of the folders."""
    with tempfile.TemporaryDirectory() as root:
        for i in range(2 * copies):
            Path(root, str(i)).symlink_to(folders / str(i % 2))
        command = [sys.executable, __file__, "--read", root]
        return int(subprocess.run(command, check=True, capture_output=True).stdout)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--read", help="only read these folders, and print the peak memory")
    options, cpu = parser.parse_args(), torch.device("cpu")
    if options.read:
        ours(loader_of(data.open_source(options.read)))
        status = Path("/proc/self/status").read_text()
        sys.exit(print(1024 * int(status.partition("VmHWM:")[2].split()[0])))
    count = BATCH * (8 if options.quick else 16)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        root = Path(scratch)
        write_images(root, count)
        baseline = image_folder(root / "folders")
        sources = {"folders": data.open_source(root / "folders")}
        if importlib.util.find_spec("webdataset"):
            sources["webdataset"] = data.open_source(root / "shard.tar")
        if importlib.util.find_spec("ffcv"):
            for name, quality in (("beton-jpeg", 90), ("beton-raw", None)):
                data.pack(sources["folders"], root / f"{name}.beton", jpeg_quality=quality)
                sources[name] = data.open_source(root / f"{name}.beton")
        loaders = {name: loader_of(source) for name, source in sources.items()}
        for loader in loaders.values():
            stack.enter_context(loader.keep_workers())
        contenders = {name: partial(ours, loader) for name, loader in loaders.items()}
        contenders["imagefolder"] = lambda: sum(len(x) for x, _ in baseline)
        seconds = {k: v[1:] for k, v in interleave(contenders, rounds=6, device=cpu).items()}
        rows = [
            row(
                name, "imagefolder", ours=seconds[name], theirs=seconds["imagefolder"], images=count
            )
            for name in sources
        ]
        once, tenfold = (peak_bytes(root / "folders", copies) for copies in (1, 10))
        rows[0]["memory_at_ten_times"] = tenfold / once
        rows[0]["kilobytes_each"] = (root / "shard.tar").stat().st_size / count / 1000
        rows += feeding_rows(sources["folders"], quick=options.quick)
    report(rows, options.json, cpu)
