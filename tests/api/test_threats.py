"""L0, patches, unions and transfer, on linear models whose answers have closed forms."""

import json
import re

import numpy as np
import pytest
import torch
from linear import spread_out, withstands
from torch import nn

import fnrobust
from fnrobust import InputError, attacks, evaluation
from fnrobust.evaluation import Stage
from fnrobust.files import cache_folder

MODEL, X, Y = spread_out(low=0.25, high=0.75)
UNION = {"linf": 0.06, "l2": 0.25, "l0": 3, "patch": 2}
THREATS = ",".join(f"{norm}:{eps}" for norm, eps in UNION.items())


def evaluate(model=MODEL, x=X, **options):
    return fnrobust.evaluate(model, (x, Y), **{"quiet": True, **options})


@pytest.fixture(autouse=True)
def _short_added_search(monkeypatch):
    monkeypatch.setattr("fnrobust.evaluation.suites.follow_up.PIXEL_QUERIES", 5)


def standing(figures):
    return torch.tensor(figures["predictions"]) == Y


def other_model():
    """Half of its weights are those of MODEL."""
    other = spread_out()[0]
    other[1].weight.data[:, ::2] = other[1].weight.data[:, ::2].roll(1, 0)
    return other


@pytest.mark.parametrize(("norm", "radii"), [("l0", [1, 2, 4]), ("patch", [1, 2, 3])])
def test_one_step_at_each_class_gives_the_exact_count(norm, radii):
    model, x, y = spread_out(classes=10, count=100)
    threat = attacks.threat_model(norm, radii[0])
    suite = [Stage("greedy", steps=1), Stage("square", steps=1)]
    result = evaluation.evaluate(model, x, y, threat, suite, radii=radii)
    for eps, each in zip(radii, result.curve, strict=True):
        assert torch.equal(each.robust, withstands(model, x, y, norm, eps))
        assert each.audit.largest_norm == eps
    assert len({each.robust_correct for each in result.curve} - {0}) == 3


def test_the_suites_have_their_own_attacks_under_l0(capsys):
    report = evaluate(norm="l0", eps=3, suite="fast", quiet=False)
    assert torch.equal(standing(report.examples), withstands(MODEL, X, Y, "l0", 3))
    assert [stage["name"] for stage in report.stages] == ["greedy", "greedy", "square"]
    assert "square: " in capsys.readouterr().err
    assert not evaluate(norm="patch", eps=8).autoattack
    with pytest.raises(InputError, match="not for linf"):
        evaluate(eps=0.1, suite="greedy")


@pytest.mark.parametrize("norm", ["l0", "patch"])
def test_random_search_sees_through_masked_gradients(norm):
    def masked(z):
        return MODEL(z.detach()) + 0 * z.sum()

    stages = [Stage("greedy", steps=2, targets=0), Stage("square", steps=600)]
    report = evaluate(masked, norm=norm, eps=UNION[norm], suite=stages)
    truth = int(withstands(MODEL, X, Y, norm, UNION[norm]).sum())
    assert truth <= report.robust_correct < (truth + report.stages[0]["robust_correct"]) / 2


@pytest.fixture(scope="module")
def union():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fnrobust.evaluation.suites.follow_up.PIXEL_QUERIES", 5)
        return evaluate(threats=THREATS, suite="short")


def test_a_union_and_each_of_its_members_are_exact(union):
    truths = [withstands(MODEL, X, Y, *threat) for threat in UNION.items()]
    for figures, truth in zip(union.threats, truths, strict=True):
        assert torch.equal(standing(figures), truth) and figures["robust_correct"] == truth.sum()
    everywhere = torch.stack(truths).all(0)
    assert torch.equal(standing(union.examples), everywhere)
    assert 0 < union.robust_correct == everywhere.sum() == union.stages[-1]["robust_correct"]
    assert MODEL(union.x_adv).argmax(1).tolist() == union.examples["predictions"]
    sizes = [attacks.threat_model(*t).relative_size(union.x_adv - X) for t in UNION.items()]
    assert torch.stack(sizes).amin(0).max() <= 1 + 1e-6


def test_a_union_is_less_than_its_weakest_member():
    """One image can be broken only through a single pixel, and the other only through all."""
    weights = torch.cat([torch.tensor([20.0]), torch.ones(99)])
    x = torch.stack(
        [torch.cat([torch.tensor([a]), torch.full((99,), b)]) for a, b in [(0, 0.25), (1, 0.15)]]
    )

    def model(z):
        return (z.flatten(1) @ weights - 40)[:, None]

    data = x.view(2, 1, 10, 10), torch.zeros(2).long()
    report = fnrobust.evaluate(
        model, data, threats=["l0:1", attacks.linf(0.1)], suite="pgd", quiet=True
    )
    assert [each["predictions"] for each in report.threats] == [[1, 0], [0, 1]]
    assert (report.clean_correct, report.robust_correct) == (2, 0)


def test_a_unions_page_has_each_headline_once_and_opens_again(union, tmp_path):
    for suffix in ("html", "json", "pdf", "svg"):
        union.save(tmp_path / f"r.{suffix}")
    text = re.sub(
        r"<svg.*?</svg>|<[^>]*>", " ", (tmp_path / "r.html").read_text("utf-8"), flags=re.S
    )
    assert (
        text.count(f"{union.robust_accuracy:.2%}") == text.count(f"{union.clean_accuracy:.2%}") == 1
    )
    assert all(f"{norm} {eps}" in text for norm, eps in UNION.items())
    assert str(fnrobust.Report.load(tmp_path / "r.json")) == str(union)
    assert (tmp_path / "r.pdf").read_bytes().startswith(b"%PDF")
    assert "Radius (patch)" in (tmp_path / "r.svg").read_text("utf-8")


def test_minimum_radii_reach_every_form_of_a_report_and_a_comparison(tmp_path):
    report = evaluate(
        minimum=True, budget=0.2, adversarial=tmp_path / "a.npz", json=tmp_path / "r.json"
    )
    radii = torch.tensor(report.minimum_radii)
    assert report.suite == "minimum" and report.median_radius == pytest.approx(np.median(radii))
    torch.testing.assert_close((report.x_adv - X).abs().amax((1, 2, 3)), radii)
    assert (MODEL(report.x_adv).argmax(1) != Y).all()
    assert np.load(tmp_path / "a.npz")["minimum_radii"].tolist() == report.minimum_radii
    page = report._repr_html_()
    assert page.count(f"{report.median_radius:.4g}") == 1 and "Minimum radii" in page
    table = fnrobust.compare({"a": [report, tmp_path / "r.json"], "b": report})
    assert table.rows[0]["columns"]["Median radius"]["values"] == [report.median_radius] * 2
    for point in table.rows[0]["curves"]["linf"][:-1:40]:
        truth = withstands(MODEL, X, Y, "linf", point["eps"]).double().mean()
        assert point["mean"] == pytest.approx(float(truth), abs=1.1 / 40)


def test_a_budget_acts_on_the_strong_suite_of_a_union_and_the_page_shows_its_course():
    report = evaluate(threats="patch:8,linf:0.06", suite="strong", budget=0.02)
    points = report.threats[1]["spending"]
    assert report.budget == 0.02 and "Passes through the model" in report._repr_html_()
    assert points[-1]["robust_correct"] == withstands(MODEL, X, Y, "linf", 0.06).sum()
    assert points[-1]["passes"] == sum(s["forward_passes"] for s in report.threats[1]["stages"])
    with pytest.raises(InputError, match="budget acts only"):
        evaluate(suite="pgd", budget=2)


class Counted(nn.Module):
    """Counts the images that pass, and is interrupted once there have been `most`."""

    seen, most = 0, float("inf")

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, z):
        Counted.seen += len(z)
        if Counted.seen > Counted.most:
            raise KeyboardInterrupt
        return self.inner(z)


@pytest.mark.parametrize(
    "how", ["cache", pytest.param("state", marks=pytest.mark.slow), "transfer"]
)
def test_an_interruption_keeps_the_work_of_every_threat_model(how, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = {"threats": "l0:3,patch:2", "batch_size": 4, "model": Counted(MODEL)}
    options["suite"] = [Stage("greedy", steps=6, targets=2), Stage("square", steps=8)]
    if how == "transfer":
        options |= {
            "model": MODEL,
            "transfer_from": Counted(other_model()),
            "suite": options["suite"][:1],
        }
    monkeypatch.setattr(Counted, "seen", 0)
    expected, whole = evaluate(**options), Counted.seen
    options["state"] = tmp_path / "state" if how == "state" else None
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Counted, "most", 1.9 * whole)
        evaluate(**options)
    Counted.seen = 0
    resumed = evaluate(**options)
    assert torch.equal(resumed.x_adv, expected.x_adv) and Counted.seen < 0.6 * whole
    assert not list(cache_folder().glob("evaluations/*.sqlite"))


def test_transfer_offers_the_sources_worst_point_and_needs_no_gradient_of_the_model():
    source, eps = other_model(), 0.1

    def in_numpy(z):
        return MODEL(torch.from_numpy(z.numpy())).detach().numpy()

    stage = Stage("pgd", loss="margin", steps=10, targets=1)  # It takes 8 steps to cross the ball.
    report = evaluate(in_numpy, eps=eps, suite=[stage], transfer_from=source)
    rival = MODEL(X).argsort(1, descending=True)[:, 1]
    worst = X + eps * (source[1].weight[rival] - source[1].weight[Y]).sign().view(X.shape)
    correct = MODEL(X).argmax(1) == Y
    expected = correct & (MODEL(worst).argmax(1) == Y)
    assert torch.equal(standing(report.examples), expected)
    assert withstands(MODEL, X, Y, "linf", eps).sum() < report.robust_correct < report.clean_correct
    torch.testing.assert_close(report.x_adv[correct & ~expected], worst[correct & ~expected])
    assert report.title.startswith("Transfer from") and not report.warnings


def test_transfer_from_the_model_itself_is_a_white_box_attack():
    report = evaluate(eps=0.06, transfer_from=MODEL)
    assert torch.equal(standing(report.examples), withstands(MODEL, X, Y, "linf", 0.06))
    assert [stage["name"] for stage in report.stages] == ["apgd-ce", "apgd-t"]
    own = evaluate(eps=0.06, transfer_from=other_model(), suite=[attacks.fgsm(attacks.linf(0.06))])
    assert report.robust_correct < own.robust_correct < own.clean_correct and not report.autoattack


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threats": "linf"}, "NORM:RADIUS"),
        ({"threats": ""}, "names no threat"),
        ({"threats": "linf:8,l2:1"}, "8/255"),
        ({"threats": "l3:1"}, "Unknown norm"),
        ({"threats": "l0:1, L0:1"}, "twice"),
        ({"threats": [0.1]}, "ThreatModel"),
        ({"threats": "l2:1", "eps": 1}, "--eps"),
        ({"threats": "l2:1", "suite": "clean"}, "no effect"),
        ({"threats": "l2:1,l0:1", "suite": "fab"}, "FAB cannot run"),
        ({"norm": "patch", "eps": 2, "radii": [2.5]}, "whole number"),
        ({"transfer_from": MODEL, "suite": "square"}, "no attack for transfer"),
        ({"transfer_from": spread_out(classes=4)[0]}, "has 4 classes"),
        ({"transfer_from": lambda z: MODEL(z.detach())}, "must have a gradient"),
        ({"transfer_from": "runs/none"}, "no run or checkpoint"),
        ({"figure": "curve.jpg"}, ".pdf, .svg, .png"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        evaluate(**options)


def test_training_alternates_and_its_run_is_evaluated_under_the_union(cli, toy, tmp_path):
    (tmp_path / "spy.py").write_text(
        "from fnrobust import attacks\n"
        "def make(threat):\n"
        "    def attack(score, x, key):\n"
        "        z = attacks.pgd(threat, steps=1, step_size=threat.eps)(score, x, key)\n"
        f"        with open({str(tmp_path / 'sizes')!r}, 'a') as file:\n"
        "            sizes = attacks.l0(1).size(z - x), (z - x).abs()\n"
        "            print(*(float(each.max()) for each in sizes), file=file)\n"
        "        return z\n"
        "    return attack\n"
    )
    options = {"data": toy, "epochs": 1, "batch_size": 16, "quiet": True, "compile": False}
    threats, attack = "linf:0.05,l0:3,patch:2", f"{tmp_path}/spy.py:make"
    run = fnrobust.train(threats=threats, attack=attack, out=tmp_path / "run", **options)
    sizes = np.loadtxt(tmp_path / "sizes")[-5:]
    assert sizes[:, 0].tolist() == [3, 4, 64, 3, 4] and sizes[2, 1] == pytest.approx(0.05)
    assert cli("evaluate", run.out, "--suite", "pgd", "--json", tmp_path / "r.json").status == 0
    assert json.loads((tmp_path / "r.json").read_text("utf-8"))["threat"]["eps_as_given"] == threats
    assert fnrobust.evaluate(run, eps=0.1, suite="pgd", quiet=True).threat["norm"] == "linf"
    for flags in (["--eps", "0.1"], ["--set", "validation.trace=true"], ["--attack", "n-fgsm"]):
        assert cli("train", "--threats", threats, *flags).status == 2


@pytest.mark.parametrize(("norm", "attack"), [("l0", "apgd"), ("patch", "square")])
def test_a_sweep_over_radii_trains_under_pixels_as_single_runs_do(norm, attack, toy, tmp_path):
    options = {"data": toy, "norm": norm, "attack": attack, "epochs": 1, "compile": False}
    options |= {"quiet": True, "set": {"attack.steps": 2, "data.limit": 32}}
    runs = fnrobust.sweep(grid={"eps": [1, 4]}, out=tmp_path / "sweep", **options).values()
    alone = fnrobust.train(eps=4, out=tmp_path / "run", **options)
    small, large = (run.history[-1]["train_loss"] for run in runs)
    assert small != large == pytest.approx(alone.history[-1]["train_loss"], rel=1e-4)


def test_validation_measures_the_union(toy):
    def validated(threats):
        settings = {
            "threat.norm": "linf",
            "threat.eps": 0.06,
            "threat.others": threats,
            "data.source": str(toy),
        }
        attack = fnrobust.config.build(fnrobust.config.load(None, settings)).validation.attack
        return MODEL(attacks.perturb(attack, MODEL, X, Y, seed=0)).argmax(1) == Y

    alone, both = validated([]), validated(["l0:9"])
    assert (both <= alone).all() and withstands(
        MODEL, X, Y, "l0", 9
    ).sum() <= both.sum() < alone.sum()


@pytest.mark.slow
def test_two_processes_agree_with_one(tmp_path):
    np.save(tmp_path / "labels.npy", Y.numpy())
    np.save(tmp_path / "fog.npy", torch.cat([X.roll(i, 3) for i in range(5)]).numpy())
    stages = [Stage("greedy", steps=5), Stage("square", steps=30)]
    for options in (
        {"threats": "l0:3,patch:2", "suite": stages, "corruptions": tmp_path},
        {"eps": 0.1, "suite": "pgd", "transfer_from": other_model()},
    ):
        one, two = (evaluate(**options, devices=count, device="cpu") for count in (1, 2))
        assert two.robust_correct == one.robust_correct < one.clean_correct
        assert two.to_dict().get("corruptions") == one.to_dict().get("corruptions")
        torch.testing.assert_close(two.x_adv, one.x_adv)


@pytest.mark.slow
def test_a_compiled_step_alternates_as_an_eager_one_does(toy, tmp_path):
    options = {"data": toy, "threats": "l0:3,patch:2,linf:0.05", "attack": "fgsm", "epochs": 1}
    options |= {"model": nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), "batch_size": 16}
    eager, compiled = (
        fnrobust.train(compile=each, out=tmp_path / str(each), quiet=True, **options).history[-1]
        for each in (False, True)
    )
    assert compiled["train_loss"] == pytest.approx(eager["train_loss"], rel=1e-3)


@pytest.mark.cuda
def test_a_gpu_agrees_with_the_closed_form(caplog):
    stages = [Stage("square", steps=20), Stage("greedy", steps=10)]
    report = evaluate(threats="l0:3,patch:2", suite=stages, device="cuda")
    for figures, norm in zip(report.threats, ("l0", "patch"), strict=True):
        assert torch.equal(standing(figures), withstands(MODEL, X, Y, norm, UNION[norm]))
    moved = evaluate(norm="l0", eps=3, suite=stages[1:], transfer_from=MODEL, device="cuda")
    assert moved.robust_correct == report.threats[0]["robust_correct"] and not caplog.text
