"""Images per second of each format, beside torchvision's ImageFolder with Pillow.

All read the same JPEGs of ImageNet's size, on the same cores, and give a bicubic random resized
crop of 224 pixels as uint8. The images are synthetic, with a photograph's spectrum and file size.
"""

import importlib.util
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from _harness import arguments, interleave, report, row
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


def ours(source: data.Source) -> None:
    augment = data.Augment(resized_crop=True)
    loader = data.Loader(source, BATCH, data.Preprocess(size=(224, 224)), augment)
    assert sum(len(batch.x) for batch in loader.batches()) == len(source)


def image_folder(root: Path) -> torch.utils.data.DataLoader:
    from torchvision import datasets, transforms

    crop = transforms.RandomResizedCrop(224, interpolation=transforms.InterpolationMode.BICUBIC)
    images = datasets.ImageFolder(root, transforms.Compose([crop, transforms.PILToTensor()]))
    workers = min(os.cpu_count() or 1, 16)
    return torch.utils.data.DataLoader(
        images, BATCH, True, num_workers=workers, persistent_workers=True
    )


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
        ours(data.open_source(options.read))
        status = Path("/proc/self/status").read_text()
        sys.exit(print(1024 * int(status.partition("VmHWM:")[2].split()[0])))
    count = BATCH * (8 if options.quick else 16)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_images(root, count)
        baseline = image_folder(root / "folders")
        sources = {"folders": data.open_source(root / "folders")}
        if importlib.util.find_spec("webdataset"):
            sources["webdataset"] = data.open_source(root / "shard.tar")
        if importlib.util.find_spec("ffcv"):
            from fnrobust.data._beton import write_beton

            for name, quality in (("beton-jpeg", 90), ("beton-raw", None)):
                write_beton(sources["folders"], root / f"{name}.beton", jpeg_quality=quality)
                sources[name] = data.open_source(root / f"{name}.beton")
        contenders = {name: partial(ours, source) for name, source in sources.items()}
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
    report(rows, options.json, cpu)
