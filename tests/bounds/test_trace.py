"""Tracing takes models as people write them, and refuses by name what it cannot bound."""

import math
import random

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from fnrobust import bounds, models, threats
from fnrobust.errors import InputError
from fnrobust.evaluation.inputs.model import inspect_model, wrap_model
from fnrobust.models.zoo import cifar, deepmind, quick_cnn, small_cnn

X = torch.rand(3, 2, 4, 4, generator=torch.Generator().manual_seed(0))


class Between(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer, self.last = nn.Conv2d(2, 2, 1), layer, nn.Linear(32, 3)

    def forward(self, x):
        return self.last(self.layer(self.first(x)).flatten(1))


def in_bfloat16(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ torch.eye(4)).float()


@torch.library.custom_op("impostor::relu", mutates_args=())
def impostor(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(0, 50)


impostor.register_fake(torch.empty_like)


def assigning_data(x):
    x.data = x.data.clamp(-50, 50)
    return x


def counting():
    calls = []
    return lambda x: calls.append(0) or x + len(calls)


REFUSED = {
    "no rule": (nn.Sequential(nn.GELU(), nn.LayerNorm(4)), "uses gelu, layer_norm"),
    "another library's": (impostor, "uses impostor.relu"),
    "gate": (lambda x: x * (2 * x).sigmoid(), "uses mul on two values"),
    "softmax within": (lambda x: x.softmax(1), "uses softmax"),
    "batch statistics": (nn.BatchNorm2d(2, track_running_stats=False), "batch's own statistics"),
    "mean of the batch": (lambda x: x - x.mean(0), "uses mean across the examples"),
    "examples swapped": (lambda x: x.flip(0), "uses flip across the examples"),
    "by position": (lambda x: x + torch.arange(len(x)).view(-1, 1, 1, 1), "across the examples"),
    "by batch size": (lambda x: x if len(x) > 1 else -x, "differ from those of its traced graph"),
    "branch": (lambda x: x if x.max() > 9 else -x, "a branch on values that depend on the image"),
    "random branch": (lambda x: x if torch.rand(()) > 1e-9 else -x, "at random"),
    "unseen assignment": (assigning_data, "assigns to a tensor's data"),
    "numpy": (lambda x: torch.from_numpy(x.detach().numpy()), "cannot trace it"),
    "state": (counting(), "differ from those of its traced graph"),
    "faint noise": (lambda x: x + 1e-9 * torch.randn_like(x), "at random"),
    "dropout left on": (lambda x: F.dropout(x, 1e-6), "at random"),
    "Python's draws": (lambda x: x if random.random() > 1e-9 else -x, "random numbers"),
    "numpy's draws": (lambda x: x + 1e-9 * np.random.rand(), "random numbers"),
    "half precision": (lambda x: x.half().float(), "in torch.float16"),
    "autocast": (in_bfloat16, "autocast|bfloat16"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_bounds_is_refused_quietly_with_its_cause(name, capfd):
    layer, cause = REFUSED[name]
    with pytest.raises(InputError, match=f"({cause}).*--method smoothing"):
        bounds.trace(Between(layer), X)
    assert capfd.readouterr() == ("", "")


def test_weights_that_are_not_finite_are_refused():
    module = Between(nn.ReLU())
    nn.init.constant_(module.first.bias, math.nan)
    with pytest.raises(InputError, match="NaN"):
        bounds.trace(module, X)


def test_a_module_in_training_mode_is_traced_for_inference_and_left_as_it_was():
    module = Between(nn.Sequential(nn.BatchNorm2d(2), nn.Dropout(0.5)))
    with torch.inference_mode():
        graph = bounds.trace(module, X[:1])
    assert module.training and not module.layer[0].running_mean.any()
    torch.testing.assert_close(bounds.forward(graph.bind(), X), module.eval()(X))


def test_a_change_through_data_is_traced_though_it_does_nothing_to_these_images():
    def clamped(x):
        x.data.clamp_(max=50)
        return x.flatten(1)

    assert bounds.forward(bounds.trace(clamped, X).bind(), X + 99).max() == 50


def test_other_weights_go_by_the_models_own_names():
    graph, other = bounds.trace(models.functional(Between(nn.ReLU())), X), Between(nn.ReLU())
    torch.testing.assert_close(bounds.forward(graph.bind(other.state_dict()), X), other(X))


def test_a_model_is_traced_as_the_engine_wraps_it():
    module = models.Normalized(Between(torch.no_grad()(nn.Tanh())), [0.4, 0.5], [0.2, 0.3])
    model = inspect_model(wrap_model(module, X), X, 3, flip=True)
    torch.testing.assert_close(bounds.forward(bounds.trace(model, X).bind(), X), model(X))


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.Sequential(nn.LogSoftmax(-1), nn.Flatten())])
def test_a_last_softmax_leaves_the_margins_of_the_logits(last):
    module = Between(nn.ReLU())
    top = module(X).topk(2)
    graph = bounds.trace(nn.Sequential(module, last), X)
    found = bounds.proved_margins(graph, X, top.indices[:, 0], threats.linf(0.0)).amin(1)
    torch.testing.assert_close(found.float(), -top.values.diff()[:, 0], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_program_of_core_operations_is_traced():
    module = Between(nn.Sequential(nn.BatchNorm2d(2), nn.MaxPool2d(3, 1, 1))).eval()
    program = torch.export.export(module, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    graph = bounds.trace(program.run_decompositions().module(), X)
    torch.testing.assert_close(bounds.forward(graph.bind(), X), module(X))


COLOUR = {"in_chans": 3, "num_classes": 5}
SMALL = {
    "small_cnn": lambda: small_cnn.SmallCNN(5, 3, (16, 16)),
    "quick_cnn": lambda: quick_cnn.QuickCNN(widths=(4, 4, 4), hidden=8, **COLOUR),
}
RESNETS = {
    "cifar": lambda: cifar.CifarResNet(layers=(1,) * 4, bottleneck=False, **COLOUR),
    "wide": lambda: cifar.WideResNet(depth=10, width=1, **COLOUR),
    "deepmind": lambda: deepmind._wide_resnet(depth=10, width=1, **COLOUR),
    "torchvision": lambda: torchvision.models.resnet18(num_classes=5),
    "timm": lambda: timm.create_model("resnet10t", num_classes=5),
}


@pytest.mark.parametrize(
    "name", [*SMALL, *(pytest.param(name, marks=pytest.mark.slow) for name in RESNETS)]
)
def test_the_usual_networks_have_bounds(name):
    module, x = {**SMALL, **RESNETS}[name]().eval(), torch.rand(1, 3, 24, 24)
    top = module(x).topk(2)
    graph, threat = bounds.trace(module, x), threats.linf(0.0)
    network = graph.bind(dtype=torch.float64)
    found = bounds.crown(network, bounds.region_of(threat, x.double()))
    exact = bounds.margins(found, top.indices[:, 0]).amin(1)
    torch.testing.assert_close(exact.float(), -top.values.diff()[:, 0], rtol=0, atol=1e-4)
