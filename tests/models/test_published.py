"""Published models as their libraries run them: pixels, labels, patches and downloads."""

import hashlib
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import timm
import torch
import torchvision
import toys
from PIL import Image

import fnrobust
from fnrobust import InputError, data, models
from fnrobust.models.weights import torch_cache
from fnrobust.opening import find_model, imagenet_outputs, open_model

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
VIT.update(image_size=8, intermediate_size=16, initializer_range=0.3)
IMAGENETTE = {"n01440764": 0, "n02102040": 217, "n02979186": 482, "n03888257": 701}
X = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def hf():
    return pytest.importorskip("transformers")


def stored(folder, model, kind="ViT", **processor):
    model.save_pretrained(folder)
    settings = {"image_processor_type": f"{kind}ImageProcessor", **(processor or {"size": 8})}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)


def classifier(hf, **settings):
    torch.manual_seed(0)
    return hf.ViTForImageClassification(hf.ViTConfig(**VIT, **settings)).eval()


def opened(name, **choices):
    return open_model(find_model(name, **choices), data.Preprocess())


def textures():
    generator = np.random.default_rng(1)
    for shape in ((45, 70), (91, 38), (500, 431), (32, 32)):
        yield Image.fromarray(generator.integers(0, 256, (*shape, 3), np.uint8))


def square(side):
    return {"height": side, "width": side}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Levit", {"size": {"shortest_edge": 28}, "crop_size": square(28)}),
        ("PoolFormer", {"size": {"shortest_edge": 384}, "crop_size": square(384)}),
        ("PoolFormer", {"size": square(24), "crop_size": square(24)}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("DeiT", {"size": square(32), "crop_size": square(28)}),
        ("ViT", {"size": {"height": 16, "width": 24}}),
        ("ViT", {"do_resize": False}),
    ],
)
def test_the_pixels_are_those_of_the_image_processor(hf, tmp_path, kind, settings):
    model = opened(stored(tmp_path, classifier(hf), kind, **settings))
    processor = hf.AutoImageProcessor.from_pretrained(tmp_path, use_fast=False)
    for image in textures():
        x = torch.from_numpy(np.array(model.preprocess(image))).permute(2, 0, 1)[None] / 255
        expected = processor(image, return_tensors="pt")["pixel_values"]
        torch.testing.assert_close(model.module.normalize(x), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("TextNet", {"size": {"shortest_edge": 32}}),
        ("TextNet", {"size": {"shortest_edge": 32}, "do_center_crop": True, "crop_size": 32}),
        ("Bit", {"size": {"shortest_edge": 16}, "do_center_crop": False}),
        ("Bit", {"do_resize": False, "crop_size": square(16)}),
    ],
)
def test_a_processor_that_we_cannot_follow_needs_a_size(hf, tmp_path, kind, settings):
    name = stored(tmp_path, classifier(hf), kind, **settings)
    with pytest.raises(InputError, match=r"cannot reproduce.*--size"):
        opened(name)
    assert opened(name, size=8).preprocess.size == (8, 8)


def test_training_does_not_resize_in_the_place_of_such_a_processor(hf, train, tmp_path):
    name = stored(tmp_path / "model", classifier(hf), "TextNet", size={"shortest_edge": 32})
    photos = toys.write_folders(tmp_path / "photos", 6, side=300)
    result = train("--model", name, data__source=photos)
    assert result.status == 2 and "--set data.size" in result.err


def test_a_model_with_no_processor_needs_a_normalisation(hf, train, tmp_path):
    theirs = classifier(hf)
    theirs.save_pretrained(folder := tmp_path / "model")
    with pytest.raises(InputError, match=r"no image processor.*--normalization"):
        opened(folder)
    assert "model.normalization" in train("--model", folder).err
    ours = opened(folder, normalization="half").module
    torch.testing.assert_close(ours(X), theirs(2 * X - 1).logits)


def test_a_grey_model_gets_grey_pixels(hf, tmp_path):
    theirs = classifier(hf, num_channels=1)
    model = opened(stored(tmp_path, theirs, size=8, image_mean=[0.1], image_std=[0.3]))
    assert model.preprocess.channels == 1
    torch.testing.assert_close(model.module(X[:, :1]), theirs((X[:, :1] - 0.1) / 0.3).logits)


def test_num_labels_counts_the_classes_where_they_have_no_names(hf, tmp_path):
    name = stored(tmp_path, classifier(hf, num_labels=10))
    settings = json.loads((tmp_path / "config.json").read_text())
    del settings["id2label"], settings["label2id"]
    (tmp_path / "config.json").write_text(json.dumps({**settings, "num_labels": 10}))
    theirs = hf.AutoModelForImageClassification.from_pretrained(name, use_kernels=False)
    torch.testing.assert_close(opened(name).module(X), theirs(2 * X - 1).logits)


def test_a_masked_autoencoder_sees_every_patch_in_order(hf, tmp_path):
    torch.manual_seed(0)
    name = stored(tmp_path, hf.ViTMAEModel(hf.ViTMAEConfig(**VIT)))
    spec = models.ModelSpec(f"hf:{name}", size=8)
    network = models.create_model(spec, pretrained=True, seed=0).eval()
    whole = hf.ViTMAEModel.from_pretrained(name, mask_ratio=0.0, use_kernels=False)
    torch.testing.assert_close(network.embed(X), whole(X).last_hidden_state[:, 0])
    state = torch.get_rng_state()
    assert network(X.repeat(1, 1, 2, 3)).shape == (3, 10)
    assert torch.equal(state, torch.get_rng_state())
    rebuilt = models.create_model(spec)  # As a run that resumes builds it.
    trainable = [[p.requires_grad for p in each.parameters()] for each in (network, rebuilt)]
    assert trainable[0] == trainable[1]
    # A checkpoint that recorded the masking keeps it.
    recorded = replace(spec, config=json.loads((tmp_path / "config.json").read_text()))
    assert models.create_model(recorded).net.config.mask_ratio == 0.75


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timms_crop_above_one_leaves_a_border(monkeypatch, mode):
    settings = timm.get_pretrained_cfg("test_resnet")
    settings = replace(settings, crop_pct=1.15, crop_mode=mode, input_size=(3, 32, 32))
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: settings)
    ours = open_model(find_model("test_resnet"), data.Preprocess(), pretrained=False).preprocess
    config = timm.data.resolve_data_config(pretrained_cfg=settings.to_dict())
    theirs = timm.data.create_transform(**config, normalize=False)
    for image in textures():
        assert np.array_equal(ours(image), theirs(image).permute(1, 2, 0))


def test_wordnet_folders_find_their_outputs(hf, tmp_path):
    folder = toys.write_folders(tmp_path / "photos", 3, names=[*IMAGENETTE][1:])
    words = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    labels = dict(enumerate(["background", *words]))
    with_background = stored(tmp_path / "model", classifier(hf, id2label=labels))
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w.pt")
    by_name = {"model": "test_resnet", "weights": tmp_path / "w.pt", "size": 32}
    for first, choices in ((0, by_name), (1, {"model": with_background})):
        fnrobust.evaluate(data=folder, suite="clean", json=tmp_path / "r.json", **choices)
        found = json.loads((tmp_path / "r.json").read_text())["examples"]["labels"]
        assert found == [first + index for index in [*IMAGENETTE.values()][1:]]


def test_only_imagenets_outputs_get_its_names():
    assert imagenet_outputs(1000, ["Parachute", "english_springer"]).index("Parachute") == 701
    assert imagenet_outputs(21843, ["n00004475"]).index("n00004475") == 0  # "organism, being"
    assert imagenet_outputs(1000, ["tench", "unicorn"]) == 1000
    assert imagenet_outputs(1002, [*IMAGENETTE]) == 1002
    alphabetical = ("English springer", "cassette player", "parachute", "tench")
    expected = ("n02102040", "n02979186", "n03888257", "n01440764")
    assert imagenet_outputs(alphabetical, [*IMAGENETTE]) == expected
    birds = tuple(f"bird {i}" for i in range(1000))
    assert imagenet_outputs(birds, [*IMAGENETTE]) == birds


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It serves `content` and counts the requests. `fault` makes it stall, or close early."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(server.content)))
            self.end_headers()
            self.wfile.write(server.content[: 5 if server.fault else None])
            if server.fault == "stall":
                over.wait()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.fault = 0, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        over.set()
        server.shutdown()


def test_torchvisions_weights_are_fetched_once_or_leave_nothing(server, tmp_path, monkeypatch):
    theirs = torchvision.models.squeezenet1_1().state_dict()
    torch.save(theirs, file := io.BytesIO())
    name = f"w-{hashlib.sha256(file.getvalue()).hexdigest()[:8]}.pth"
    url = f"http://127.0.0.1:{server.server_port}/{name}"
    monkeypatch.setattr(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.value, "url", url)
    spec = models.ModelSpec("torchvision/squeezenet1_1", 1000)
    faults = [("stall", file.getvalue()), ("close", file.getvalue()), (None, b"another file")]
    with monkeypatch.context() as patch:
        patch.setattr(torch_cache, "TIMEOUT", 0.2)
        for server.fault, server.content in faults:
            with pytest.raises(InputError, match="Cannot fetch"):
                models.create_model(spec, pretrained=True)
            assert not [*(tmp_path / "hub" / "checkpoints").iterdir()]
    server.requests, server.content = 0, file.getvalue()
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda rank: torch_cache.fetch(url, check_hash=True), range(3)))
    torch.testing.assert_close(models.create_model(spec, pretrained=True).state_dict(), theirs)
    assert server.requests == 1
