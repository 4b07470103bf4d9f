"""Models that are only queried, and surrogates. A linear model has its radii in closed form."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import one_hot

import fnrobust
from fnrobust import InputError, RunError, models

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(3, 16, generator=GENERATOR)
X = torch.randint(100, 156, (8, 1, 4, 4), generator=GENERATOR) / 255


def linear(x):
    return (x.flatten(1) - 0.5) @ WEIGHT.T


Y = linear(X).argmax(1)


def true_radii(norm):
    """The distance to the nearest boundary. All of them lie inside the box."""
    leads = linear(X).gather(1, Y[:, None]) - linear(X)
    slopes = (WEIGHT[Y][:, None] - WEIGHT).norm({"linf": 1, "l2": 2}[norm], dim=2)
    return (leads / slopes).nan_to_num(torch.inf).amin(1)


def between_radii(norm):
    """A radius in the widest gap, as a ratio, between two images' own."""
    radii = true_radii(norm).sort().values[1:-1]
    place = (radii[1:] / radii[:-1]).argmax()
    return float(radii[place : place + 2].prod().sqrt())


class Endpoint:
    """Counts what it is sent, and fails past a limit."""

    def __init__(self, answer=lambda logits: logits.argmax(1).tolist(), fails_after=np.inf):
        self.answer, self.fails_after, self.sent = answer, fails_after, 0

    def __call__(self, x):
        if self.sent > self.fails_after:
            raise ConnectionError("503")
        self.sent += len(x)
        return self.answer(linear(x.detach()))


def evaluate(model, **settings):
    return fnrobust.evaluate(model, (X, Y), quiet=True, **settings)


@pytest.mark.parametrize(("norm", "slack"), [("linf", 1.01), ("l2", 1.15)])
def test_minimum_radii_by_labels_are_near_the_closed_form(norm, slack):
    endpoint = Endpoint()
    report = evaluate(endpoint, norm=norm, minimum=True, queries=450)
    ratios = torch.tensor(report.minimum_radii) / true_radii(norm)
    assert ratios.min() > 0.9999 and ratios.median() < slack
    assert 0.8 * 450 * len(X) < report.queries_sent == endpoint.sent <= 450 * len(X)


ANSWERS = {
    "a list of classes": lambda logits: logits.argmax(1).tolist(),
    "a column of floats": lambda logits: logits.argmax(1, keepdim=True).float().numpy(),
    "booleans": lambda logits: logits == logits.amax(1, keepdim=True),
    "smoothed one-hot rows": lambda logits: 9.0 * one_hot(logits.argmax(1), 3) - 1,
    "probabilities": lambda logits: logits.softmax(1),
}


@pytest.mark.parametrize("form", ANSWERS)
def test_the_attack_follows_from_the_answers_and_keeps_to_the_cap(form):
    endpoint, eps = Endpoint(ANSWERS[form]), between_radii("linf")
    report = evaluate(endpoint, eps=eps, queries=250)
    assert report.examples.robust == (true_radii("linf") > eps).tolist()
    assert report.title.startswith("Square" if form == "probabilities" else "RayS")
    assert report.warning_codes == ["queries_only"]
    assert (report.top5_accuracy is None) == (form != "probabilities")
    assert report.queries_sent == endpoint.sent <= 250 * len(X)


def test_the_cap_holds_for_all_radii_and_mirrors_together():
    endpoint = Endpoint(ANSWERS["probabilities"])
    evaluate(endpoint, eps=1e-4, radii=[2e-4], flip=True, queries=320)
    assert endpoint.sent <= 320 * len(X)
    with pytest.raises(InputError, match="--queries of at least"):
        evaluate(endpoint, eps=0.1, queries=30)


def test_labels_reach_a_target_in_8_bits():
    target = int(Y[0])
    report = evaluate(Endpoint(), eps=40 / 255, target=target, bits=8, queries=300)
    assert report.target_reached == report.n == (target != Y).sum()
    z = report.x_adv[:]
    assert (linear(z).argmax(1) == target).all() and torch.allclose(255 * z, (255 * z).round())


def test_a_target_that_nothing_reaches_is_no_sign_of_robustness():
    never_2 = Endpoint(lambda logits: logits[:, :2].argmax(1))
    y = linear(X)[:, :2].argmax(1)
    report = fnrobust.evaluate(never_2, (X, y), classes=[*"012"], target=2, eps=0.1, queries=120)
    assert "idle_attack" in report.warning_codes


def test_an_endpoint_that_fails_half_way_loses_little(tmp_path):
    settings = {"eps": between_radii("l2"), "norm": "l2", "queries": 200}
    whole = evaluate(Endpoint(), **settings)
    with pytest.raises(RunError, match=r"503.*Repeat the command"):
        evaluate(Endpoint(fails_after=0.7 * whole.queries_sent), **settings)
    resumed = evaluate(Endpoint(), **settings)
    assert resumed.examples.robust == whole.examples.robust
    assert resumed.stages[0].forward_passes == whole.stages[0].forward_passes
    assert resumed.queries_sent < whole.queries_sent - 100


def test_labels_with_a_surrogate_get_its_attacks_and_then_queries():
    endpoint, eps = Endpoint(), between_radii("l2")
    report = evaluate(endpoint, surrogate=linear, suite="pgd", norm="l2", eps=eps, queries=120)
    assert [stage.name for stage in report.stages] == ["pgd", "HopSkipJump"]
    assert report.stages[0].robust_correct == (true_radii("l2") > eps).sum()
    assert endpoint.sent <= 120 * len(X)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.Sigmoid()])
def test_a_surrogate_gives_the_gradient_and_the_model_the_verdict(last):
    def shifted(x):
        return linear(x) + torch.tensor([0.5, 0.0, -0.5])

    endpoint, eps = Endpoint(last), between_radii("linf")
    suite = fnrobust.evaluation.Stage("apgd-t", steps=10, loss="margin")
    report = evaluate(endpoint, surrogate=shifted, suite=suite, eps=eps)
    assert report.examples.robust == (true_radii("linf") > eps).tolist()
    assert len(report.stages) == 1 and not report.warnings and "shifted" in report.title


def test_a_step_with_a_surrogate_keeps_its_values():
    def jpeg(x):
        files = [io.BytesIO() for _ in x]
        for image, file in zip((255 * x[:, 0]).round().byte().numpy(), files, strict=True):
            Image.fromarray(image).save(file, "JPEG")
        return np.stack([np.float32(Image.open(file))[None] for file in files]) / 255

    x = X.clone().requires_grad_()
    z = models.WithSurrogate(jpeg)(x)
    assert np.array_equal(z.detach(), jpeg(X)) and not torch.equal(z, X)
    assert torch.equal(torch.autograd.grad(z, x, X)[0], X)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"norm": "l1"}, "linf and l2"),
        ({"suite": "pgd"}, "labels alone"),
        ({"suite": "pgd", "queries": 500}, "leave out --suite"),
        ({"suite": "strong", "budget": 2}, "only queried"),
        ({"suite": "square", "surrogate": linear}, "no effect"),
        ({"surrogate": lambda x: linear(x.detach())}, "surrogate must have a gradient"),
        ({"checklist": True}, "needs logits"),
    ],
)
def test_what_labels_cannot_serve_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(Endpoint(), eps=0.1, **settings)


def test_probabilities_that_reach_zero_are_queried_as_labels():
    saturated = Endpoint(lambda logits: (300 * logits).softmax(1))
    with pytest.raises(InputError, match=r"saturated.*--queries"):
        evaluate(saturated, eps=0.05)
    report = evaluate(saturated, eps=0.05, queries=100)
    by_labels = evaluate(Endpoint(), eps=0.05, queries=100)
    assert report.title == by_labels.title and report.robust_correct < len(X)
    assert report.examples.robust == by_labels.examples.robust


def test_unlike_attacks_by_queries_are_not_tested_against_each_other():
    settings = [(Endpoint(), 80), (Endpoint(), 80), (Endpoint(), 90), (linear, 80)]
    reports = [evaluate(model, eps=0.01, queries=queries) for model, queries in settings]
    differences = fnrobust.compare(reports, names="a,b,c,d", quiet=True).differences
    assert [(each.a, each.b) for each in differences if each.robust] == [("a", "b")]
