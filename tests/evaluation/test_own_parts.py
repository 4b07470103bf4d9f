"""The examples of a user's measurement and goal, against plain loops and closed forms."""

import json
import runpy
import zlib
from pathlib import Path

import pytest
import torch
from linear import linear, truly_robust, worst_margins

import fnrobust
from fnrobust import InputError, attacks, evaluation, goals, random
from fnrobust.plugins import load_factory

EXAMPLES = Path(__file__).parents[2] / "examples"
NOISE = f"{EXAMPLES}/own_measurement.py:NoiseAccuracy"
TOP_K = f"{EXAMPLES}/own_goal.py:OutOfTopK"
NoiseAccuracy, OutOfTopK = load_factory(NOISE), load_factory(TOP_K)

MODEL, X, Y = linear()
EPS = 0.05
STAGES = [evaluation.Stage("apgd-ce", steps=20, restarts=1), evaluation.Stage("square", steps=20)]


def noise_accuracy(sigma):
    keys = random.fold(random.fold(random.key(0), zlib.crc32(b"noise")), torch.arange(len(X)))
    noisy = (X + sigma * random.normal(keys, X.shape[1:])).clamp(0, 1)
    return (MODEL(noisy).argmax(1) == Y).double().mean().item()


def measured(measurement, model=MODEL, **options):
    examples, options = evaluation.Examples(X, Y), evaluation.Options(**options)
    return evaluation.measure(model, examples, [measurement], options)[0]


def stop_at(stage, share):
    def progress(now):
        if now.stage == stage and now.done >= share:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("name", ["own_measurement.py", "own_goal.py"])
def test_the_examples_run_and_are_short(name):
    report = runpy.run_path(str(EXAMPLES / name), run_name="__main__")["report"]
    assert 0 < report.robust_correct < report.n
    assert len((EXAMPLES / name).read_text("utf-8").splitlines()) < 40


def test_a_measurement_is_that_of_a_plain_loop_and_reaches_every_form_of_the_report(tmp_path):
    report = fnrobust.evaluate(
        MODEL, (X, Y), suite="clean", measure=NOISE, batch_size=7, json=tmp_path / "r.json"
    )
    expected = {"noise": {"sigma": 0.1, "accuracy": noise_accuracy(0.1)}}
    assert json.loads((tmp_path / "r.json").read_text("utf-8"))["measurements"] == expected
    assert noise_accuracy(0.1) != report.clean_accuracy
    assert "sigma" in str(report) and "sigma" in report._repr_html_()


def test_a_measurement_resumes_without_repeating_finished_batches(tmp_path):
    options, shares = {"state": tmp_path / "state", "batch_size": 2}, []
    with pytest.raises(KeyboardInterrupt):
        measured(NoiseAccuracy(0.3), progress=stop_at("noise", 0.6), **options)
    found = measured(NoiseAccuracy(0.3), progress=lambda now: shares.append(now.done), **options)
    assert found["accuracy"] == noise_accuracy(0.3) and shares == [0.8, 1.0]
    with pytest.raises(InputError, match=r"state\.noise .* differs in: measurement"):
        measured(NoiseAccuracy(0.31), **options)


@pytest.mark.parametrize("changed", ["attribute", "class constant", "model"])
def test_the_cache_never_gives_a_changed_measurement_its_old_work(tmp_path, changed):
    class Scaled(evaluation.Measurement):
        factor = 1

        def __init__(self):
            self.offset = 0

        def run(self, engine):
            def batch(x, y, key):
                return {"z": self.factor * engine.logits(x) + self.offset}

            return engine.map("z", batch)["z"]

    measurement, sign = Scaled(), [1]
    options = {"model": lambda z: sign[0] * MODEL(z), "cache": tmp_path, "batch_size": 2}
    with pytest.raises(KeyboardInterrupt):
        measured(measurement, progress=stop_at("z", 0.6), **options)
    measurement.offset = int(changed == "attribute")
    Scaled.factor = 2 if changed == "class constant" else 1
    sign[0] = -1 if changed == "model" else 1
    expected = Scaled.factor * sign[0] * MODEL(X) + measurement.offset
    torch.testing.assert_close(measured(measurement, **options), expected)


def test_a_measurement_goes_on_after_running_out_of_memory():
    class Hungry(evaluation.Measurement):
        def run(self, engine):
            def batch(x, y, key):
                if len(x) > 2 and (x == X[20]).flatten(1).all(1).any():
                    raise torch.OutOfMemoryError("CUDA out of memory")
                return {"x": x}

            return engine.map("x", batch)["x"]

    assert torch.equal(measured(Hungry(), batch_size=4), X)


def test_a_goal_gives_every_verdict():
    y = Y.clone()
    y[1::5] = MODEL(X).topk(2).indices[1::5, 1]  # These are wrong, but not broken.
    result = evaluation.evaluate(MODEL, X, y, attacks.linf(EPS), STAGES, goal=OutOfTopK())

    def in_top_two(x, y):
        return (MODEL(x).topk(2).indices == y[:, None]).any(1)

    assert torch.equal(result.correct, in_top_two(X, y))
    broken = list(result.adversarial)
    assert broken and not in_top_two(torch.stack([*result.adversarial.values()]), y[broken]).any()
    # Two classes can pass the label together only if each can alone.
    provably_robust = (worst_margins(MODEL, X, y, EPS) > 0).sum(1) < 2
    assert result.robust[provably_robust].all() and "top-2" in result.title
    assert truly_robust(MODEL, X, y, EPS).sum() < provably_robust.sum()


class BecomesZero(goals.Goal):
    """Class 0 passes the label. The label has another form than a class number."""

    def margin(self, outputs, y):
        return outputs[:, 0] - (outputs * y).sum(1)


@pytest.mark.parametrize("form", ["logits", "softmax", "randomised"])
def test_a_goal_with_labels_of_its_own_gets_its_closed_form(form):
    models = {
        "logits": MODEL,
        "softmax": lambda z: MODEL(z).softmax(1),
        "randomised": lambda z: MODEL(z) + 2e-4 * torch.randn(len(z), 5),
    }
    rows = (MODEL(X).argmax(1) == Y) & (Y != 0)
    x, one_hot = X[rows], torch.eye(5)[Y[rows]]
    stages = [evaluation.Stage("pgd", steps=8, eot=2)]
    result = evaluation.evaluate(
        models[form], x, one_hot, attacks.linf(EPS), stages, goal=BecomesZero()
    )
    truth = worst_margins(MODEL, x, Y[rows], EPS)[:, 0] <= 0
    assert torch.equal(result.robust, truth) and 0 < truth.sum() < len(x)


def test_a_goal_resumes_and_another_goal_does_not(tmp_path):
    def run(goal, **options):
        return evaluation.evaluate(MODEL, X, Y, attacks.linf(EPS), STAGES, goal=goal, **options)

    state, seen = tmp_path / "state", []
    with pytest.raises(KeyboardInterrupt):
        run(OutOfTopK(), state=state, progress=stop_at("square", 0))
    resumed, whole = run(OutOfTopK(), state=state, progress=seen.append), run(OutOfTopK())
    assert {now.stage for now in seen} == {"square"}
    assert torch.equal(resumed.broken_by, whole.broken_by)
    for other in (OutOfTopK(3), goals.MISCLASSIFICATION):
        with pytest.raises(InputError, match="differs in: goal"):
            run(other, state=state)


def test_the_losses_are_those_of_the_images_also_after_resuming(tmp_path):
    options = {"threats": "linf:0.02,l2:0.3", "suite": "pgd", "state": tmp_path / "state"}
    report, resumed = (fnrobust.evaluate(MODEL, (X, Y), quiet=True, **options) for _ in range(2))
    for x, loss in ((X, report.clean_loss), (report.x_adv, report.adversarial_loss)):
        assert loss == pytest.approx(torch.nn.functional.cross_entropy(MODEL(x), Y).item())
    assert resumed.adversarial_loss == report.adversarial_loss > report.clean_loss


class Summed(evaluation.Measurement):
    def run(self, engine):
        return engine.map("sum", lambda x, y, key: {"sum": x.sum()})


class Twice(evaluation.Measurement):
    def run(self, engine):
        return [engine.map("same", lambda x, y, key: {"y": y}) for _ in range(2)]


class PerClass(goals.Goal):
    def margin(self, outputs, y):
        return outputs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measure": Summed()}, "a row for each"),
        ({"measure": Twice()}, "'same' is taken"),
        ({"measure": [NOISE, NoiseAccuracy(0.2)]}, "the name 'noise'"),
        ({"measure": TOP_K}, "takes a Measurement"),
        ({"measure": type("a/b", (Summed,), {})()}, "part of a file's name"),
        ({"goal": "top-2"}, "takes a Goal"),
        ({"goal": PerClass()}, "one margin"),
        ({"split": "val", "read": {"test_split": "val"}}, "either --split"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        fnrobust.evaluate(MODEL, (X, Y), suite="clean", **options)


@pytest.mark.slow
def test_two_processes_resume_the_work_of_one_and_agree_with_it(tmp_path, monkeypatch):
    options = {"eps": EPS, "suite": STAGES, "goal": TOP_K, "measure": NOISE, "batch_size": 4}
    options |= {"quiet": True, "device": "cpu"}
    one = fnrobust.evaluate(MODEL, (X, Y), **options)
    two = fnrobust.evaluate(MODEL, (X, Y), devices=2, state=tmp_path / "two", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(evaluation.Engine, "report", lambda _, now: stop_at("noise", 0.3)(now))
        fnrobust.evaluate(MODEL, (X, Y), state=tmp_path / "both", **options)
    both = fnrobust.evaluate(MODEL, (X, Y), devices=2, state=tmp_path / "both", **options)
    for report in (two, both):
        assert report.examples == one.examples and report.measurements == one.measurements
        torch.testing.assert_close(report.x_adv, one.x_adv)
    assert one.goal == "top-2" and one.measurements["noise"]["accuracy"] == noise_accuracy(0.1)
    # Only the journal can give the same times to the last digit.
    assert fnrobust.evaluate(MODEL, (X, Y), state=tmp_path / "two", **options).stages == two.stages
