import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fnrobust import InputError, random
from fnrobust.models import (
    ModelSpec,
    count_model,
    create_model,
    functional,
    model_defaults,
    model_names,
)

IMAGENET = {
    "convnext_tiny": 28_589_128,
    "convnext_tiny_convstem": 28_627_432,
    "convnext_small_convstem": 50_261_992,
    "convnext_base_convstem": 88_753_416,
    "convnext_large_convstem": 198_134_680,
    "vit_small_patch16_224": 22_050_664,
    "vit_small_convstem": 22_777_576,
    "deit_small_convstem": 22_777_576,
    "deit3_medium_patch16_224": 38_849_512,
    "vit_medium_convstem": 39_527_272,
    "vit_base_convstem": 87_147_112,
    "convnext_iso_small": 22_308_712,
    "convnext_iso_small_convstem": 23_035_624,
    "convnext_iso_wide": 28_083_160,
    "convnext_iso_wide_convstem": 28_791_640,
    "xcit_n12": 3_053_224,
    "xcit_s12": 26_253_304,
    "xcit_m12": 46_401_160,
    "xcit_l12": 103_792_648,
    "resnet50_gelu": 25_557_032,
    "torchvision/wide_resnet50_2": 68_883_240,
    "torchvision/inception_v3": 23_834_568,
}
CIFAR = [
    ("xcit_s12", 10, {"patch_size": 4}, 25_872_154),
    ("xcit_m12", 10, {"patch_size": 4}, 45_893_290),
    ("xcit_l12", 10, {"patch_size": 4}, 103_031_338),
    ("resnet50_32", 10, {}, 23_520_842),
    ("resnet18_cifar", 10, {}, 11_173_962),
    ("resnet18_cifar", 100, {}, 11_220_132),
    ("resnet50_cifar", 10, {}, 23_520_842),
    ("preact_resnet18", 10, {}, 11_171_146),
    ("preact_resnet18", 10, {"final_bn": True}, 11_172_170),
    ("wrn_16_8", 10, {}, 10_961_370),
    ("wrn_22_8", 10, {}, 17_158_106),
    ("wrn_22_8", 100, {}, 17_204_276),
    ("WRN-28-10", 10, {}, 36_479_194),
    ("wrn_34_10", 10, {}, 46_160_474),
    ("wrn_34_10", 100, {}, 46_218_164),
    ("wrn_34_20", 10, {}, 184_531_674),
    ("wrn_70_16", 10, {}, 266_796_506),
    ("wrn_106_16", 10, {}, 415_475_162),
    ("vgg16_bn_cifar", 10, {}, 15_253_578),
    ("vgg16_bn_cifar", 100, {}, 15_299_748),
    ("vgg16_cifar", 10, {}, 15_245_130),
    ("vgg19_bn_cifar", 10, {}, 20_565_834),
    ("vit_small_cifar", 10, {}, 9_523_722),
    ("vit_small_cifar", 100, {}, 9_569_892),
]
# One small member of each family, with all of its dropout on.
DEPTH = {"drop_path_rate": 0.5, "drop_rate": 0.3}
TINY = {
    "small-cnn": {"drop_rate": 0.3},
    "convnext_tiny_convstem": {"depths": (1, 1, 1, 1), "dims": (96, 16, 16, 16), **DEPTH},
    "convnext_iso_small_convstem": {"depth": 2, "width": 16, **DEPTH},
    "vit_medium_convstem": {"depth": 2, "embed_dim": 16, **DEPTH},
    "xcit_s12": {"depth": 1, "embed_dim": 32, "patch_size": 8, "cls_attn_layers": 1, **DEPTH},
    "cait_s12_224": {"depth": 1, "embed_dim": 16, "depth_token_only": 1, **DEPTH},
    "poolformer_m12": {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8), **DEPTH},
    "resnet18_gelu": {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8), "drop_rate": 0.3},
    "resnet50_cifar": {"layers": (1, 1, 1, 1), "drop_rate": 0.3},
    "preact_resnet18": {"layers": (1, 1, 1, 1), "drop_rate": 0.3},
    "wrn_16_4": {"depth": 10, "width": 1, "drop_rate": 0.3, "act_layer": "silu"},
    "vgg16_bn_cifar": {"convs": (1, 1, 1, 1, 1)},
    "vit_small_cifar": {"depth": 1, "embed_dim": 16},
    "quick_cnn": {"widths": (8, 8, 8), "drop_rate": 0.3},
}


def skeleton(name, classes=1000, size=224, **settings):
    model_names()  # Libraries must not be imported while the default device is meta.
    with torch.device("meta"):
        return create_model(ModelSpec(name, classes, 3, size, **settings))


def size_of(module):
    return sum(p.numel() for p in module.parameters())


@pytest.mark.parametrize(("name", "count"), IMAGENET.items())
def test_imagenet_models_have_the_published_parameter_counts(name, count):
    assert size_of(skeleton(name)) == count


@pytest.mark.parametrize(("name", "classes", "options", "count"), CIFAR)
def test_cifar_models_have_the_published_parameter_counts(name, classes, options, count):
    assert size_of(skeleton(name, classes, 32, options=options)) == count


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [
        ("convnext_tiny_convstem", "stem.stem.3.weight", (96, 48, 3, 3)),
        ("convnext_tiny_convstem", "stem.stem.4.bias", (96,)),
        ("vit_small_convstem", "patch_embed.proj.stem.12.weight", (384, 384, 1, 1)),
        ("vit_medium_convstem", "pos_embed", (1, 196, 512)),
        ("vit_medium_convstem", "blocks.11.ls2.gamma", (512,)),
        ("convnext_iso_small", "blocks.17.pwconv1.weight", (1536, 384)),
        ("convnext_iso_wide_convstem", "stem.stem.12.bias", (432,)),
        ("xcit_n12", "patch_embed.proj.6.1.running_var", (128,)),
        ("preact_resnet18", "layer2.0.shortcut.0.weight", (128, 64, 1, 1)),
        ("wrn_28_10", "block3.layer.0.convShortcut.weight", (640, 320, 1, 1)),
    ],
)
def test_keys_are_those_of_the_released_weights(name, key, shape):
    assert skeleton(name).state_dict()[key].shape == shape


@pytest.mark.parametrize(
    "name", ["small-cnn", *(pytest.param(n, marks=pytest.mark.slow) for n in list(TINY)[1:])]
)
def test_dropout_follows_each_examples_key_and_the_pass_is_one_graph(name):
    model = functional(create_model(ModelSpec(name, 5, 3, 32, options=TINY[name])))
    x, keys = random.uniform(random.key(0), (4, 3, 32, 32)), random.split(random.key(1), 4)

    def forward(keys):
        return model.apply(model.params, model.buffers, x, train=True, key=keys)[0]

    # A compiled pass does not seed the global generator, so only keyed dropout can agree.
    compiled = torch.compile(forward, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(keys), forward(keys))
    assert not torch.allclose(forward(keys), forward(random.fold(keys, 1)))


@pytest.mark.parametrize(("channels", "size"), [(1, (28, 28)), (3, (5, 9)), (3, (70, 64))])
def test_quick_cnn_takes_any_size_and_sees_its_last_pixel(channels, size):
    network = create_model(ModelSpec("quick_cnn", 7, channels, size), seed=0).eval()
    x = random.uniform(random.key(0), (2, channels, *size)).requires_grad_()
    (logits := network(x))[:, 0].sum().backward()
    assert logits.shape == (2, 7) and x.grad[..., -1, -1].all()


@pytest.mark.parametrize("options", [{"widths": [8]}, {"widths": [8, 0]}, {"hidden": 0}])
def test_an_empty_quick_cnn_is_refused(options):
    with pytest.raises(InputError, match="two or more widths"):
        create_model(ModelSpec("quick_cnn", options=options))


@pytest.mark.parametrize("patch", [2, 4, 8, 16])
def test_xcit_patches_shrink_by_dropping_the_first_strides(patch):
    network = skeleton("xcit_n12", 10, 32, options={"patch_size": patch})
    _, grid = network.patch_embed(torch.empty(1, 3, 32, 32, device="meta"))
    assert grid == (32 // patch, 32 // patch)
    assert network.patch_embed.proj[6][0].stride == (2, 2)


@pytest.mark.parametrize("patch", [1, 3, 32])
def test_other_xcit_patches_are_refused(patch):
    with pytest.raises(InputError, match="2, 4, 8 or 16"):
        skeleton("xcit_n12", options={"patch_size": patch})


@pytest.mark.parametrize(
    ("name", "options", "activated"),
    [
        ("preact_resnet18", {}, False),
        ("preact_resnet18", {"preact_shortcut": True}, True),
        ("wrn_16_4", {}, True),
    ],
)
def test_pre_activation_shortcuts_take_the_published_input(name, options, activated):
    network = create_model(ModelSpec(name, options=options), seed=0).eval()
    block = network.block2.layer[0] if "wrn" in name else network.layer2[0]
    x = random.normal(random.key(0), (2, 64, 4, 4))
    a = F.relu(block.bn1(x))
    shortcut = (block.convShortcut or block.shortcut)(a if activated else x)
    expected = block.conv2(F.relu(block.bn2(block.conv1(a)))) + shortcut
    torch.testing.assert_close(block(x), expected)


@pytest.mark.parametrize("name", ["vit_small_convstem", "vit_medium_convstem", "vit_small_cifar"])
def test_vits_train_under_a_resolution_ramp(name):
    options = {"depth": 1, "embed_dim": 24}
    fixed = create_model(ModelSpec(name, 5, 3, 64, options=options), seed=0).eval()
    spec = ModelSpec(name, 5, 3, 64, options=options, variable_size=True)
    ramped = create_model(spec, seed=0).eval()
    x = random.uniform(random.key(0), (2, 3, 64, 64))
    torch.testing.assert_close(ramped(x), fixed(x))
    ramped(x[..., :32, :32]).square().sum().backward()
    assert ramped.pos_embed.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("name", "mean"),
    [
        ("convnext_base_convstem", None),
        ("vit_base_convstem", None),
        ("xcit_s12", None),
        ("vit_small_convstem", (0.485, 0.456, 0.406)),
        ("resnet50_gelu", (0.5, 0.5, 0.5)),
    ],
)
def test_default_normalisation_is_that_of_the_released_weights(name, mean):
    assert model_defaults(name).mean == mean


def test_torchvision_defaults_give_its_own_resize():
    for name, resize in [("resnet50.imagenet1k_v1", 256), ("resnet50", 232), ("inception_v3", 342)]:
        defaults = model_defaults(f"torchvision/{name}")
        assert int(defaults.size[0] / defaults.crop_ratio) == resize


def test_operations_equal_a_count_by_hand():
    counts = count_model(create_model(ModelSpec(channels=1, size=28)), (1, 28, 28))
    conv1, conv2, dense = 14 * 14 * 16 * 16, 7 * 7 * 32 * 16 * 16, 1568 * 100 + 100 * 10
    assert counts.macs == conv1 + conv2 + dense
    assert counts.by_module["conv2"] == (32 * 16 * 16, conv2)
    assert counts.by_operator == {"convolution": conv1 + conv2, "addmm": dense}


def test_operations_include_attention_and_lists_of_modules():
    spec = ModelSpec("vit_small_cifar", size=8, options={"depth": 1, "embed_dim": 16})
    counts = count_model(create_model(spec), (3, 8, 8))
    assert counts.by_module["blocks.0.attn"][1] == 5 * 4 * 16 * 16 + 2 * 5 * 5 * 16
    counts = count_model(create_model(ModelSpec("xcit_s12", options=TINY["xcit_s12"])), (3, 32, 32))
    assert counts.by_module["blocks"] == counts.by_module["blocks.0"]


def test_timm_itself_builds_the_registered_models():
    import timm

    import fnrobust.models.architectures  # noqa: F401

    network = timm.create_model("wrn_16_4", num_classes=7, act_layer="gelu")
    assert network.fc.out_features == 7
    assert not any(isinstance(layer, nn.ReLU) for layer in network.modules())
