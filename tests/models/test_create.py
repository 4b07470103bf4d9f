import json
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fnrobust import InputError, random
from fnrobust.models import (
    ModelSpec,
    count_outputs,
    create_model,
    freeze,
    functional,
    model_defaults,
    normalization,
)

FACTORY = """
from dataclasses import dataclass
from torch import nn

@dataclass
class Width:
    value: int = 3

def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, Width().value))

def broken():
    return 1 / 0

def number():
    return 3
"""


def images(*shape):
    return random.uniform(random.key(0), shape)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 4), st.integers(2, 12))
def test_small_cnn_fits_any_images_and_classes(height, width, channels, classes):
    module = create_model(ModelSpec("small-cnn", classes, channels, (height, width)))
    assert count_outputs(module, (channels, height, width)) == classes
    assert count_outputs(module, (channels, height + 9, width + 20)) == classes
    assert module.training


@pytest.mark.slow
def test_small_cnn_needs_neither_timm_nor_torchvision():
    code = (
        "import sys; from fnrobust.models import *; create_model(ModelSpec()); "
        "assert not {'timm', 'torchvision'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_seed_alone_decides_the_weights():
    before = torch.get_rng_state()
    a, b, c = (create_model(ModelSpec(), seed=seed).head.weight for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c)
    assert torch.equal(torch.get_rng_state(), before)


def test_with_no_seed_the_weights_follow_torchs_generator():
    def drawn(seed):
        torch.manual_seed(seed)
        return [create_model(ModelSpec(lora=1)).state_dict() for _ in range(2)]

    with torch.random.fork_rng([]):
        (a, following), (same, _), (other, _) = drawn(1), drawn(1), drawn(2)
    torch.testing.assert_close(a, same, rtol=0, atol=0)
    for name in ("head.weight", "conv1.lora_A.default.weight"):
        assert not torch.equal(a[name], other[name]) and not torch.equal(a[name], following[name])


def test_a_cifar_resnet_can_start_as_torchvisions():
    network = create_model(
        ModelSpec("resnet18_cifar", options={"kaiming_init": True, "layers": (1, 1, 1, 1)}), seed=0
    )
    for conv in (network.layer2[0].conv1, network.layer2[0].shortcut[0]):
        fan_out = conv.weight[:, 0].numel()
        assert conv.weight.std().item() == pytest.approx((2 / fan_out) ** 0.5, rel=0.03)
    assert network.conv1.weight.abs().max() <= 27**-0.5  # Uniform, as torch's default is.


def test_a_spec_survives_json():
    spec = ModelSpec("resnet18", 5, 3, 24, (0.5,), (0.2, 0.3, 0.4), {"drop_rate": 0.1})
    assert ModelSpec(**json.loads(json.dumps(asdict(spec)))) == spec


def test_normalisation_is_the_first_operation():
    mean, std = normalization("ImageNet")
    plain = create_model(ModelSpec(), seed=0)
    wrapped = create_model(ModelSpec(mean=mean, std=std), seed=0)
    x = images(2, 3, 32, 32)
    shift, scale = torch.tensor(mean).view(3, 1, 1), torch.tensor(std).view(3, 1, 1)
    torch.testing.assert_close(wrapped(x), plain((x - shift) / scale))
    assert {"normalize.mean", "normalize.std", "model.head.bias"} <= set(wrapped.state_dict())
    assert normalization("0.1,0.2/3,4") == ((0.1, 0.2), (3, 4))


def test_no_decay_names_are_reachable_through_the_normalisation():
    options = {"depth": 1, "embed_dim": 16}
    module = create_model(ModelSpec("vit_small_cifar", mean=(0.5,), std=(0.5,), options=options))
    named = module.no_weight_decay() & set(functional(module).params)
    assert named == {"model.pos_embed", "model.cls_token"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "smal-cnn"}, "Did you mean 'small-cnn'"),
        ({"name": "preact_resnet_18"}, "Did you mean 'preact_resnet18'"),
        ({"name": "alexnet"}, "torchvision/alexnet"),
        ({"name": "torchvision/resnet5"}, "torchvision/resnet50"),
        ({"name": "resnet18.a1_in1"}, "resnet18.a1_in1k"),
        ({"options": {"depht": 3}}, "depht"),
        ({"name": "wrn_16_4", "options": {"depth": 17}}, "10, 16, 22"),
        ({"name": "resnet18", "options": {"checkpoint_path": "x"}}, "cannot be set"),
        ({"classes": 1}, "at least 2"),
        ({"mean": (0.5, 0.5), "std": (1, 1)}, "2 values, for 3 channels"),
        ({"mean": (0.5,), "std": (0,)}, "std must be above 0"),
        ({"name": "vgg16_cifar", "blurpool": True}, "strided convolution"),
        ({"name": "vgg16_cifar", "bn_splits": 2}, "batch norm"),
        ({"name": "vgg16_cifar", "bn_eps": 0.1}, "no batch norm"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        create_model(ModelSpec(**settings))


def test_pretrained_weights_that_do_not_exist_are_refused():
    for name in ("small-cnn", "wrn_16_4"):
        with pytest.raises(InputError, match="no pretrained weights"):
            create_model(ModelSpec(name), pretrained=True)


def test_torchvision_models_take_other_channels_and_classes():
    module = create_model(ModelSpec("torchvision/squeezenet1_1", 4, 1, 32))
    assert count_outputs(module, (1, 32, 32)) == 4


def test_images_that_do_not_fit_are_named():
    with pytest.raises(InputError, match="2×32×32"):
        count_outputs(create_model(ModelSpec()), (2, 32, 32))


def test_a_factory_is_seeded_and_its_failures_are_named(tmp_path):
    file = tmp_path / "my nét.py"
    file.write_bytes(b"\xef\xbb\xbf" + FACTORY.replace("\n", "\r\n").encode())
    a, b = (create_model(ModelSpec(f"{file}:make"), seed=3) for _ in range(2))
    assert torch.equal(a[1].weight, b[1].weight)
    assert model_defaults(f"{file}:make") is None
    for name, message in [
        (f"{file}:mak", "Did you mean 'make'"),
        (f"{file}:broken", "line 13: ZeroDivisionError"),
        (f"{file}:number", "must return an nn.Module"),
        (str(file), "FILE.py:FACTORY"),
        (f"{tmp_path}/none.py:make", "Cannot read"),
    ]:
        with pytest.raises(InputError, match=message):
            create_model(ModelSpec(name))


def test_blurpool_filters_only_wide_strided_convolutions():
    plain, blurred = (create_model(ModelSpec(blurpool=on), seed=0) for on in (False, True))
    assert {"conv1.weight", "conv2.conv.weight", "conv2.blur_filter"} <= set(blurred.state_dict())
    x = images(1, 16, 6, 6)
    padded = F.pad(x, (1, 1, 1, 1))
    rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
    smooth = (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16
    torch.testing.assert_close(blurred.conv2(x), plain.conv2(smooth))


def test_split_batch_norm_treats_each_block_as_a_batch_of_its_own():
    plain = functional(create_model(ModelSpec(size=8), seed=0))
    split = functional(create_model(ModelSpec(size=8, bn_splits=3), seed=0))
    x = images(6, 3, 8, 8)

    def train(model, x):
        return model.apply(model.params, model.buffers, x, train=True)

    logits, buffers = torch.compile(train, fullgraph=True, backend="aot_eager")(split, x)
    for block, layer in enumerate(["bn2", "bn2.aux_bn.0", "bn2.aux_bn.1"]):
        rows = slice(2 * block, 2 * block + 2)
        alone, statistics = train(plain, x[rows])
        torch.testing.assert_close(logits[rows], alone)
        torch.testing.assert_close(buffers[f"{layer}.running_var"], statistics["bn2.running_var"])
    main = {name: buffers[name] for name in plain.buffers}
    inferred = split.apply(split.params, buffers, x[:5])[0]
    torch.testing.assert_close(inferred, plain.apply(plain.params, main, x[:5])[0])
    with pytest.raises(InputError, match="5 does not divide into 3"):
        train(split, x[:5])


def test_split_batch_norm_keeps_the_activation_inside_timms_norm_layers():
    plain, split = (
        create_model(ModelSpec("test_efficientnet", bn_splits=n), seed=0) for n in (1, 2)
    )
    x = images(4, 3, 64, 64)
    torch.testing.assert_close(split(x)[:2], plain(x[:2]))


def test_batch_norm_settings_reach_every_layer():
    module = create_model(ModelSpec(bn_momentum=0.5, bn_eps=0.25, bn_splits=2))
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert [(layer.momentum, layer.eps) for layer in norms] == [(0.5, 0.25)] * 4


@pytest.mark.parametrize(
    ("parts", "trained"),
    [
        ([], {"conv1", "bn1", "conv2", "bn2", "hidden", "head"}),
        (["stem"], {"conv2", "bn2", "hidden", "head"}),
        (["!stem"], {"conv1", "bn1"}),
        (["features"], {"head"}),
        (["classifier", "bn*", "!bn2"], {"conv1", "conv2", "bn2", "hidden"}),
    ],
)
def test_frozen_parameters_leave_the_trainable_tree(parts, trained):
    module = create_model(ModelSpec(mean=(0.5,), std=(0.5,)))
    freeze(module, parts)
    assert {name.split(".")[1] for name in functional(module).params} == trained


def test_the_stem_of_a_vit_includes_its_token_and_positions():
    module = create_model(ModelSpec("vit_small_cifar", options={"depth": 1, "embed_dim": 16}))
    frozen = {name.split(".")[0] for name in freeze(module, ["stem"])}
    assert frozen == {"cls_token", "pos_embed", "patch_embed"}


def test_freezing_nothing_or_everything_is_refused():
    with pytest.raises(InputError, match="Did you mean 'hidden'"):
        freeze(create_model(ModelSpec()), ["hiden"])
    with pytest.raises(InputError, match="nothing to train"):
        freeze(create_model(ModelSpec()), ["*"])


@pytest.mark.slow
def test_pretrained_resnet_gives_timms_logits_through_the_pure_function():
    import timm

    name = "resnet18.a1_in1k"
    own = model_defaults(name)
    spec = ModelSpec(f"timm/{name}", own.classes, own.channels, own.size, own.mean, own.std)
    model = functional(create_model(spec, pretrained=True))
    reference = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(reference)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    x = images(2, 3, 224, 224)
    logits, _ = model.apply(model.params, model.buffers, x)
    torch.testing.assert_close(logits, reference((x - mean) / std))
    assert (own.crop_ratio, own.interpolation) == (config["crop_pct"], config["interpolation"])
