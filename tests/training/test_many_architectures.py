"""A varied sample of timm's and torchvision's models, through an attack and a step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fnrobust import attacks, models, optim, random, training

THIN = {"depths": (1, 1, 1, 1)}
ARCHITECTURES = {
    "test_resnet": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "test_convnext": {},
    "test_efficientnet_evos": {},
    "test_mambaout": {},
    "test_vit3": {},
    "regnety_002": {},
    "mobilenetv3_small_050": {},
    "ghostnet_050": {"drop_rate": 0.0},
    "dla46_c": {},
    "convnextv2_atto": THIN,
    "edgenext_xx_small": {},
    "mobilevit_xxs": {},
    "efficientvit_m0": {},
    "levit_128s": {"depth": (1, 1, 1)},
    "tiny_vit_5m_224": THIN,
    "xcit_nano_12_p16_224": {"depth": 2},
    "deit_tiny_distilled_patch16_224": {"depth": 2},
    "eva02_tiny_patch14_224": {"depth": 2, "patch_size": 16},
    "swinv2_tiny_window8_256": {**THIN, "embed_dim": 24, "drop_path_rate": 0.0},
    "pvt_v2_b0": THIN,
    "gmlp_ti16_224": {},
    "sequencer2d_s": {"layers": [1, 1, 1, 1], "embed_dims": [16] * 4, "hidden_sizes": [8] * 4},
    "torchvision/shufflenet_v2_x0_5": {},
    "torchvision/squeezenet1_1": {},
    "torchvision/mnasnet0_5": {},
    "torchvision/efficientnet_b0": {"stochastic_depth_prob": 0.0},
    "torchvision/googlenet": {},
}
EPS, RATE = 0.5, 0.01


def without_randomness(module):
    """Our dropout draws from keys, and torch's does not. Layers that start at zero get values."""
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    with torch.no_grad():
        for i, p in enumerate(p for p in module.parameters() if not p.any()):
            p += 0.1 * random.normal(random.key(i), p.shape)
    return module


def attacked(module, x, y):
    z = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(F.cross_entropy(module.eval()(z), y, reduction="sum"), z)
    return (x + EPS * F.normalize(grad.double(), dim=(1, 2, 3), eps=0).float()).clamp(0, 1)


def flat(tensors, less):
    return torch.cat([(tensors[name] - t).flatten().double() for name, t in less.items()])


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_attack_and_a_step_match_plain_torch(name):
    spec = models.ModelSpec(name, 5, size=(64, 64), options=ARCHITECTURES[name])
    module = without_randomness(models.create_model(spec, seed=0))
    x, y = random.uniform(random.key(0), (3, 3, 64, 64)), torch.arange(3)
    for (
        layer
    ) in module.modules():  # Statistics of real activations, so that inference has a signal.
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = 0.99
    with torch.no_grad():
        module.train()(x)

    found = []

    def attack(score, x, key):
        found.append(attacks.fgsm(attacks.l2(EPS), noise=0)(score, x, key))
        return found[-1]

    model = models.check_model(module, x, train=True).model
    assert model.apply.compiles
    method = training.Method(training.adversarial(attack), optim.sgd(RATE))
    trainer = training.make_trainer(model, method, training.Execution(tuned=False))
    before = trainer.init(random.key(0))
    state, _ = trainer.step(before, training.Batch(x, y))

    expected = attacked(module, x, y)
    assert (found[0] - expected).norm() < 1e-3 * (expected - x).norm()
    F.cross_entropy(module.train()(found[0]), y).backward()
    torch.optim.SGD(module.parameters(), RATE).step()
    theirs = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    assert flat(theirs, state.params).norm() < 1e-3 * flat(theirs, before.params).norm()
    torch.testing.assert_close(state.buffers, {k: theirs[k] for k in state.buffers})
    # At the new weights nothing of the earlier passes is left.
    with torch.no_grad():
        logits = model.apply(state.params, state.buffers, x)[0]
        assert (logits - module.eval()(x)).norm() < 1e-3 * logits.norm()
