"""Models and data as people have them give the right count, or a warning."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from linear import linear, truly_robust
from torch import nn
from torch.utils.checkpoint import checkpoint

from fnrobust import attacks
from fnrobust.evaluation import Stage, evaluate
from fnrobust.evaluation.inputs import examples as _examples
from fnrobust.evaluation.search import finds as _finds

THREAT, SUITE = attacks.linf(0.03), [Stage("apgd-t", steps=2, loss="margin")]


class Wrapped(nn.Module):
    def __init__(self, inner, forward):
        super().__init__()
        self.inner, self.function = inner, forward

    def forward(self, x):
        return self.function(self.inner, x)


def locked(model):
    model.lock = threading.Lock()
    return model


def in_place(inner, x):
    x -= 0.5
    return inner(x + 0.5)


FORMS = {
    "reentrant": lambda m: Wrapped(m, lambda f, x: checkpoint(f, x, use_reentrant=True)),
    "reentrant function": lambda m: lambda x: checkpoint(m, x, use_reentrant=True),
    "checkpoint": lambda m: Wrapped(m, lambda f, x: checkpoint(f, x, use_reentrant=False)),
    "attribute": lambda m: Wrapped(m, lambda f, x: SimpleNamespace(logits=f(x))),
    "squeezed": lambda m: Wrapped(m, lambda f, x: f(x).squeeze()),
    "in place": lambda m: Wrapped(m, in_place),
    "cannot be copied": locked,
    "float64": lambda m: m.double(),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_a_model_gets_its_true_count(form):
    model, x, y = linear()
    truth = truly_robust(model, x, y, 0.03)
    result = evaluate(FORMS[form](model), x, y, THREAT, [*SUITE, Stage("fab", steps=1, restarts=1)])
    assert torch.equal(result.robust, truth) and not result.warnings
    assert form == "reentrant function" or all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("function", [False, True])
def test_the_callers_mode_changes_nothing(mode, function):
    expected = evaluate(*linear(), THREAT, [attacks.fgsm(THREAT), *SUITE])
    y = expected.labels
    with mode():
        model, x, _ = linear()
        given = (lambda z: model(z)) if function else model
        found = evaluate(given, x, y.clone(), THREAT, [attacks.fgsm(THREAT), *SUITE])
    assert torch.equal(found.robust, truly_robust(*linear(), 0.03))
    assert torch.equal(found.broken_by, expected.broken_by) and found.warnings == expected.warnings


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "attack", [Stage("pgd", steps=1), Stage("square", steps=2), attacks.fgsm(THREAT)]
)
def test_logits_that_are_not_numbers_are_never_robust(value, attack):
    def model(z):
        moved = ((z - 0.5).abs() > 0.01).flatten(1).any(1, keepdim=True)
        return torch.where(
            moved, value, torch.tensor([9.0, 0]) + z.mean((1, 2, 3))[:, None] * torch.tensor([0, 1])
        )

    result = evaluate(model, torch.full((5, 3, 4, 4), 0.5), torch.zeros(5).long(), THREAT, [attack])
    assert (result.clean_correct, result.robust_correct, result.audit.nan_count) == (5, 0, 5)
    assert "NaN or infinite logits for 5" in " ".join(result.warnings)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("where", ["everywhere", "only when attacked"])
def test_a_gradient_that_is_nan_in_part_is_used_and_warned_of(where, own):
    model, x, _ = linear(classes=2)
    x, threat = 0.4 + 0.2 * x, attacks.l2(0.05)
    x[:, 0, 0, 0], model[1].weight.data[:, 0] = 0.5, 0
    model[1].bias.data -= model(x).mean(0).detach()
    y = model(x).argmax(1)

    def faulty(z):
        pixel = z[:, :1, 0, 0]
        below = -(pixel - 0.5).abs() + (-1 if where == "everywhere" else 1e-7)
        return model(z) + torch.where(pixel > 2, below.sqrt(), 0)

    attack = (
        attacks.pgd(threat, steps=20, step_size=0.05)
        if own
        else Stage("apgd-ce", steps=10, restarts=1)
    )
    result = evaluate(faulty, x, y, threat, [attack, Stage("square", steps=1)])
    distance = -attacks.margin(model(x), y) / model[1].weight.diff(dim=0).norm()
    assert torch.equal(result.robust, distance > 0.05) and 0 < result.robust_correct < 35
    assert sum("not finite" in warning for warning in result.warnings) == 1


def test_labels_and_pixels_as_people_have_them():
    model, x, y = linear()
    truth = truly_robust(model, x, y, 0.03)
    for labels in (y[:, None], y.float(), y.numpy().astype("uint8"), nn.functional.one_hot(y)):
        assert torch.equal(evaluate(model, x, labels, THREAT, SUITE).robust, truth)
    result = evaluate(model, x * (1 + 2e-7) - 3e-8, y, THREAT, SUITE)
    assert torch.equal(result.robust, truth) and result.audit[2:] == (0, 1)


def test_images_are_read_in_parts_and_finds_go_to_disk(monkeypatch, tmp_path):
    model, x, y = linear()
    expected, reads = evaluate(model, x, y, THREAT, SUITE), []

    class OnDisk:
        shape = x.shape

        def __getitem__(self, rows):
            reads.append(len(part := np.load(tmp_path / "x.npy", mmap_mode="r")[rows]))
            return part

    np.save(tmp_path / "x.npy", x.numpy())
    monkeypatch.setattr(_examples, "_VALUES_AT_ONCE", 8 * 48)
    monkeypatch.setattr(_finds, "_MEMORY_BYTES", 2 * 4 * 48)
    found = evaluate(model, OnDisk(), y, THREAT, SUITE, batch_size=2)
    assert max(reads) < len(x) and found.data_hash == expected.data_hash
    assert not isinstance(found.adversarial, dict) and len(found.adversarial) > 2
    torch.testing.assert_close(dict(found.adversarial), expected.adversarial)
