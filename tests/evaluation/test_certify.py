"""`certify`, against a linear model's closed form. The mathematics has its own tests."""

import json

import pytest
import torch
from linear import idle, linear, truly_robust
from torch import nn

import fnrobust
from fnrobust import InputError, RunError, proofs
from fnrobust.evaluation.measurements import proof

EPS = 0.03
QUICK = {"eps": EPS, "suite": "pgd", "quiet": True}


@pytest.fixture(scope="module")
def case():
    """A model, its data with six wrong labels, and each image's true verdict."""
    model, x, y = linear(count=24)
    y[[1, 5, 6]] = (y[[1, 5, 6]] + 1) % model(x).shape[1]
    correct, robust = model(x).argmax(1) == y, truly_robust(model, x, y, EPS)
    verdicts = [
        "proved" if stands else "broken" if right else "misclassified"
        for right, stands in zip(correct, robust, strict=True)
    ]
    assert min(map(verdicts.count, ("proved", "broken", "misclassified"))) >= 3
    return model, (x, y), verdicts


@pytest.fixture(scope="module")
def reports(case):
    model, data, _ = case
    auto = fnrobust.certify(model, data, eps=EPS, quiet=True)
    return auto, fnrobust.certify(model, data, eps=EPS, method="crown", quiet=True)


@pytest.fixture
def loose(monkeypatch):
    """Intervals that prove nothing."""
    margins = proof.bounds.proved_margins

    def without_intervals(graph, x, y, threat, method, **options):
        return margins(graph, x, y, threat, method=method, **options) - (
            1e3 if method == "ibp" else 0
        )

    monkeypatch.setattr(proof.bounds, "proved_margins", without_intervals)


def assert_adversarial(report, model, x, y, verdicts):
    wrong = model(report.x_adv).argmax(1) != y
    assert wrong.tolist() == [verdict != "proved" for verdict in verdicts]
    assert (report.x_adv.double() - x).abs().max() <= EPS
    assert report.examples.predictions == model(report.x_adv).argmax(1).tolist()


def test_auto_gives_each_image_its_true_verdict(case, reports):
    model, (x, y), verdicts = case
    report, _ = reports
    assert report.examples.verdicts == verdicts
    assert (report.proved, report.broken, report.undecided) == (
        verdicts.count("proved"),
        verdicts.count("broken"),
        0,
    )
    assert [stage.robust_correct for stage in report.stages[-2:]] == [report.proved] * 2
    assert sum(counts.proved for counts in report.per_class) == report.robust_correct
    assert_adversarial(report, model, x, y, verdicts)


def test_a_bound_alone_shows_no_upper_bound(case, reports, tmp_path):
    _, report = reports
    assert report.examples.verdicts == [v.replace("broken", "undecided") for v in case[2]]
    report.save(tmp_path / "r.json")
    report.save(tmp_path / "r.html")
    stored = json.loads((tmp_path / "r.json").read_text("utf-8"))
    assert stored["robust_correct"] is stored["robust_accuracy"] is report.robust_interval is None
    assert "robust" not in stored["examples"] and "robust_correct" not in stored["per_class"][0]
    assert stored["proved_accuracy"] == case[2].count("proved") / 24 and stored["broken"] == 0
    assert str(fnrobust.Report.load(tmp_path / "r.json")) == str(report)
    for text in (str(report), (tmp_path / "r.html").read_text("utf-8")):
        assert "Proved accuracy" in text and "Robust accuracy" not in text

    (tmp_path / "r.json").write_text(json.dumps({**stored, "proved": 24}))
    with pytest.raises(InputError, match="not those of its verdicts"):
        fnrobust.Report.load(tmp_path / "r.json")


def test_compare_has_a_column_and_a_test_for_proofs(reports, tmp_path):
    auto, crown = reports
    table = fnrobust.compare({"A": auto, "B": crown}, table=tmp_path / "t.md")
    assert [row.columns["Proved, linf 0.03"].mean for row in table.rows] == [auto.proved / 24] * 2
    assert table.rows[1].robust_accuracy is None and "linf 0.03" not in table.rows[1].columns
    (difference,) = table.differences
    assert difference.proved.difference == 0 and difference.robust is None
    assert "Proved, ℓ∞ (ε = 0.03)" in (tmp_path / "t.md").read_text("utf-8")


def test_a_false_proof_stops_everything(case, monkeypatch, tmp_path):
    model, (x, _), _ = case
    margins = proof.bounds.proved_margins
    monkeypatch.setattr(
        proof.bounds, "proved_margins", lambda *args, **kw: margins(*args, **kw) + 1e3
    )
    with pytest.raises(RunError, match="Internal fault"):
        fnrobust.certify(model, (x, model(x).argmax(1)), **QUICK, json=tmp_path / "r.json")
    assert not (tmp_path / "r.json").exists()


def test_crown_is_left_undecided_when_its_time_runs_out():
    """The second ReLU gets (x + 1) - (x + 1) - 0.1, which intervals do not see to be negative."""
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1), nn.ReLU(), nn.Linear(1, 2))
    values = [[1.0], [1.0]], [1.0, 1.0], [[1.0, -1.0]], [-0.1], [[-1.0], [0.0]], [0.05, 0.0]
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, values), strict=True)))
    data = torch.full((2, 1), 0.5), torch.zeros(2, dtype=torch.long)
    for timeout, prover in [(None, "crown"), (1e-9, None)]:
        report = fnrobust.certify(model, data, eps=0.2, method="crown", timeout=timeout, quiet=True)
        assert report.examples.proved_by == [prover] * 2


def test_inputs_need_not_be_images(case):
    model, (x, y), verdicts = case
    report = fnrobust.certify(model, (x[:10].flatten(1), y[:10]), eps=EPS, quiet=True)
    assert report.examples.verdicts == verdicts[:10]


class Noisy(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


def with_nan(model):
    last = nn.Linear(1, 1)
    nn.init.constant_(last.weight, torch.nan)
    return nn.Sequential(model, nn.Unflatten(1, (-1, 1)), last, nn.Flatten())


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"method": "ibp", "timeout": 1}, "--timeout acts only"),
        (None, {"method": "auto", "sigma": 1}, "--sigma acts only"),
        (None, {"votes": 1000}, "--votes acts only"),
        (None, {"method": "crown", "adversarial": "a.npz"}, "--adversarial acts only"),
        (None, {"suite": "clean"}, "needs an attack"),
        (None, {"method": "crwn"}, "Did you mean 'crown'"),
        (None, {"timeout": 0}, "--timeout must be"),
        (None, {"norm": "l1"}, "only the library's linf and l2"),
        (None, {"eps": torch.full((24,), EPS)}, "one radius"),
        (lambda model: model.forward, {}, "a plain function.*smoothing"),
        (lambda model: nn.Sequential(Noisy(), model), {}, "randomised"),
        (lambda model: nn.Sequential(Noisy(), model), {"sigma": 0.1}, "randomised"),
        (lambda model: nn.Sequential(nn.GroupNorm(1, 3), model), {}, "norm.*smoothing"),
        (with_nan, {}, "finite|NaN"),
        (with_nan, {"sigma": 0.1}, "finite|NaN"),
    ],
)
def test_refusals(case, change, options, message):
    model, data, _ = case
    with pytest.raises(InputError, match=message):
        fnrobust.certify(change(model) if change else model, data, **{"eps": EPS, **options})


def test_smoothing_takes_a_function_and_says_what_it_proves(case):
    model, (x, y), _ = case
    report = fnrobust.certify(model.forward, (x[:6], y[:6]), sigma=0.02, votes=512, quiet=True)
    assert (report.threat.norm, report.threat.eps, report.proof.sigma) == ("l2", 0.02, 0.02)
    assert 0 < report.proved <= report.clean_correct <= 4 and report.broken == 0
    assert report.robust_correct is report.top5_accuracy is None
    assert "Proved accuracy of the smoothed classifier" in str(report) and "0.001" in str(report)


def test_the_command_takes_the_runs_threat_and_gates_on_proofs(cli, trained, tmp_path):
    path = tmp_path / "r.json"
    result = cli("certify", trained, "--method", "ibp", "--fail-under", 1, "--json", path)
    stored = json.loads(path.read_text("utf-8"))
    assert result.status == 3 and "proved accuracy" in result.err
    assert stored["gate"]["accuracy"] == stored["proved"] / 24 < stored["clean_accuracy"]
    recorded = fnrobust.runs.load_checkpoint(trained / "best.safetensors").info["threat"]
    assert stored["threat"]["eps_as_given"] == str(recorded["eps"])


def test_branching_breaks_what_attacks_miss_and_resumes_by_image(
    case, loose, monkeypatch, tmp_path
):
    model, (x, y), verdicts = case
    calls = []

    def interrupted(*args, **options):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return proofs.prove(*args, **options)

    monkeypatch.setattr(proof, "prove", interrupted)
    options = {**QUICK, "suite": idle, "state": tmp_path / "state"}
    with pytest.raises(KeyboardInterrupt):
        fnrobust.certify(model, (x, y), **options)
    report = fnrobust.certify(model, (x, y), **options)
    assert len(calls) == report.clean_correct + 1
    assert report.examples.verdicts == verdicts
    assert [stage.robust_correct for stage in report.stages] == [18, report.proved]
    assert not report.warnings
    assert_adversarial(report, model, x, y, verdicts)
    with pytest.raises(InputError, match="another evaluation"):
        fnrobust.certify(model, (x, y), **{**options, "eps": 2 * EPS})


def test_proofs_are_not_resumed_for_a_model_that_changed_unseen(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Hardtanh(0.0, 0.9), nn.Linear(1, 1))
    nn.init.constant_(model[2].weight, -10)
    model[2].bias = nn.Parameter(torch.tensor(9.5).expand(1))  # Its stride is 0.
    data = torch.tensor([0.1, 0.2, 0.3, 0.4, 0.88]).view(5, 1, 1, 1), torch.ones(5).long()
    options = {"eps": 0.1, "method": "ibp", "state": tmp_path / "state", "quiet": True}
    assert fnrobust.certify(model, data, **options).proved == 5
    model[1].max_val = 1.0  # No image reaches either limit, but a perturbed one can.
    assert fnrobust.certify(model, data, **options).proved == 4


def test_a_candidate_counts_only_if_it_is_confirmed(case, loose, monkeypatch):
    model, (x, y), _ = case
    far = x[model(x).argmax(1) != y[2]][0]
    monkeypatch.setattr(proof, "prove", lambda *args, **options: proofs.Verdict(None, far))
    report = fnrobust.certify(model, (x[2:3], y[2:3]), **{**QUICK, "suite": idle}, fail_under=0)
    assert report.examples.verdicts == ["undecided"]
    assert report.warning_codes == ["idle_attack", "nothing_proved"] and report.gate.passed


@pytest.mark.slow
def test_two_processes_agree_with_one(case):
    model, (x, y), verdicts = case
    report = fnrobust.certify(model, (x, y), **{**QUICK, "suite": idle}, devices=2)
    assert report.examples.verdicts == verdicts
    assert_adversarial(report, model, x, y, verdicts)


@pytest.mark.cuda
@pytest.mark.parametrize("suite", ["pgd", idle])
def test_a_gpu_gives_the_same_verdicts(case, suite):
    model, (x, y), verdicts = case
    report = fnrobust.certify(model, (x, y), **{**QUICK, "suite": suite}, device="cuda")
    assert report.examples.verdicts == verdicts
    assert_adversarial(report, model, x, y, verdicts)
