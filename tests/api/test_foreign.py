"""Models from elsewhere that are for grey or RGB images only."""

import numpy as np
import pytest
import torch
import toys
from torch import nn

import fnrobust
from fnrobust import InputError, models

FACTORY = """
import torch
from torch import nn

def make(channels={}):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(channels, 3, 8), nn.Flatten())
"""


def network(channels=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(channels, 3, 8), nn.Flatten()).eval()


@pytest.mark.parametrize("channels", [1, 3])
def test_images_are_converted_for_a_model_of_the_other_channels(channels, train, tmp_path):
    grey = toys.images(48)[0][..., :1]
    given, taken = grey.repeat(4 - channels, 3), grey.repeat(channels, 3)
    x, model = torch.from_numpy(taken).permute(0, 3, 1, 2) / 255, network(channels)
    np.savez(data := tmp_path / "d.npz", images=given, labels=model(x).argmax(1), classes=[*"abc"])
    (file := tmp_path / "net.py").write_text(FACTORY.format(channels))
    for subject in (f"{file}:make", model, lambda z: model(z)):
        report = fnrobust.evaluate(subject, data, suite="pgd", eps=0, limit=8)
        assert report.clean_correct == 8 and report.x_adv[:].shape == (8, channels, 8, 8)
    np.savez(data, images=given, labels=np.arange(48) % 3)
    settings = {"data__source": data, "train__epochs": 1, "validation__every": 0}
    settings.update(model__name=f"{file}:make", attack__name="none", data__val_size=3)
    refused = train(**settings, data__channels=4 - channels)
    assert refused.status == 2 and f"data.channels={channels}" in refused.err
    result = train(**settings)
    assert result.status == 0, result.err
    assert f"channels = {channels}" in (result.path / "config.toml").read_text()


def test_grey_images_get_each_channels_own_normalisation(tmp_path):
    images, model = toys.images(24)[0][..., 0], network()
    mean, std = torch.tensor([[0.9, 0.5, 0.1], [0.1, 1.0, 0.2]])[..., None, None]
    labels = model((torch.from_numpy(images)[:, None] / 255 - mean) / std).argmax(1)
    (file := tmp_path / "net.py").write_text(FACTORY.format(3))
    report = fnrobust.evaluate(
        f"{file}:make", (images, labels), suite="clean", normalization="0.9,0.5,0.1/0.1,1,0.2"
    )
    assert report.clean_correct == 24


def test_a_named_model_takes_its_channels_from_its_weights(tmp_path):
    images = toys.images(8)[0][..., :1]
    model = models.create_model(models.ModelSpec(classes=3, channels=1, size=8), seed=1).eval()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    labels = model(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).argmax(1)
    colour = (images.repeat(3, 3), labels)
    report = fnrobust.evaluate("small-cnn", colour, weights=tmp_path / "w.pt", suite="clean")
    assert report.clean_correct == 8
    grey = models.create_model(models.ModelSpec("test_resnet", channels=1))
    torch.save(grey.state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"takes 1 channel, so.*--normalization"):
        fnrobust.evaluate("test_resnet", colour, weights=tmp_path / "w.pt", suite="clean")
