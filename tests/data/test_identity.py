import os
import shutil

import numpy as np
import pytest
import torch
import toys
from PIL import Image

from fnrobust import data


def test_the_digest_notices_any_one_pixel_label_or_name():
    images, labels = toys.images(300)
    digests = {data.digest(data.arrays(images, labels))}
    for row in (1, 157, 299):
        changed = images.copy()
        changed[row, 7, 7, 2] ^= 1
        digests.add(data.digest(data.arrays(changed, labels)))
    digests.add(data.digest(data.arrays(images, np.where(np.arange(300) == 5, 0, labels))))
    digests.add(data.digest(data.arrays(images, labels, "abc")))
    digests.add(data.digest(data.arrays(images[::-1], labels)))
    digests.add(data.digest(data.arrays(images / 255 + 1e-4, labels)))
    assert len(digests) == 8


def test_an_identity_depends_on_the_pixels_alone(tmp_path):
    images, labels = toys.images(24)
    expected = data.identities(data.arrays(images, labels))
    assert len(set(expected.tolist())) == 24
    x = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    for given in ((x, labels), list(zip(x, labels, strict=True))):
        assert np.array_equal(data.identities(data.open_source(given)), expected)
    folder = toys.write_folders(tmp_path / "a")
    shutil.move(folder / "bee" / "001.png", folder / "bee" / "renamed.png")
    Image.new("RGB", (8, 8)).save(folder / "ant" / "0 added.png")
    (folder / "cat" / "zz.png").write_bytes(b"damaged")
    found = data.identities(data.open_source(folder))
    assert np.isin(found, expected).tolist() == [False, *[True] * 24, False] and found[-1] == 0


def test_files_are_read_once_and_again_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder, reads, decode = toys.write_folders(tmp_path / "a"), [], data.formats.folders.decode
    source = data.open_source(folder)
    monkeypatch.setattr(
        data.formats.folders, "decode", lambda *given: reads.append(1) or decode(*given)
    )
    before = data.identities(source)
    assert np.array_equal(data.identities(source.select([5, 2])), before[[5, 2]])
    assert len(reads) == 24

    path = folder / "ant" / "003.png"
    status = path.stat()
    Image.new("RGB", (8, 8)).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = data.identities(source)
    assert np.flatnonzero(after != before).tolist() == [1] and len(reads) == 25

    (cached,) = (tmp_path / "cache").rglob("*.npz")
    cached.write_bytes(cached.read_bytes()[:200])
    assert np.array_equal(data.identities(source), after)
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # No folder can be made in a file.
    assert np.array_equal(data.identities(source), after)


def test_a_replaced_reader_is_not_answered_from_the_cache(tmp_path):
    from dataclasses import replace

    source = data.open_source(toys.write_folders(tmp_path))
    turned = replace(source, read=lambda i: source.read(i).rotate(90))
    assert not np.isin(data.identities(source), data.identities(turned)).any()


def test_many_images_get_the_same_identities_from_several_workers():
    source = data.arrays(*toys.images(2500, side=2))
    rows = [0, 255, 256, 2499]
    assert np.array_equal(data.identities(source)[rows], data.identities(source.select(rows)))


@pytest.mark.parametrize("kept", [0, 5 * 192, 2**28])
def test_lazy_images_index_as_a_tensor_does(tmp_path, monkeypatch, kept):
    monkeypatch.setattr(data.loading.evaluation, "_KEPT_BYTES", kept)
    images, labels = toys.images(150)
    source = data.Source(
        name="own",
        labels=labels,
        classes=("a", "b", "c"),
        read=lambda i: Image.fromarray(images[i]),
    )
    lazy, x = data.LazyImages(source, data.Preprocess()), torch.tensor(images).permute(0, 3, 1, 2)
    assert (len(lazy), lazy.shape, lazy.dtype) == (150, x.shape, x.dtype)
    for rows in (3, -1, slice(2, 140), torch.tensor([149, 3, 3]), slice(0, 0), x[:, 0, 0, 0] > 99):
        assert torch.equal(lazy[rows], x[rows])
        lazy[rows].zero_()
    assert torch.equal(lazy[:], x)
