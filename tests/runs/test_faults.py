"""A run survives faulty speed-ups and short memory, and an idle attack is never robustness."""

import logging
import tomllib
from dataclasses import replace

import pytest
import tiny
import torch
import toys
from torch import nn
from toys import assert_same_run

from fnrobust import RunError, attacks, config, data, optim, runs, training
from fnrobust.parallel import World

PIXELS, LABELS = toys.images(48)
SOURCE = data.arrays(PIXELS, LABELS, classes=list("abcde"))
THREAT = attacks.linf(0.05)
PLAIN = training.Method(training.standard(), optim.sgd(0.05, momentum=0.9))


def experiment(**changes):
    usual = {
        "module": tiny.module(),
        "method": PLAIN,
        "loader": data.Loader(SOURCE, 16),
        "epochs": 2,
        "validation": runs.Validation(SOURCE, attacks.pgd(THREAT, steps=3)),
    }
    return runs.Experiment(**usual | changes)


def fit(out, world=None, **changes):
    return runs.fit(experiment(**changes), out, world=world or World(), progress=False)


@pytest.fixture(autouse=True)
def _no_compiler_traces(monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "fnrobust"]


def cannot_build(graph, inputs):
    raise RuntimeError("Python.h: No such file")


def miscompiles(graph, inputs):
    for node in graph.graph.nodes:
        if node.target is torch.tanh:
            node.target = torch.sigmoid
    graph.recompile()
    return graph


@pytest.mark.parametrize(
    ("backend", "reason"), [(cannot_build, "Python.h"), (miscompiles, "away from the eager")]
)
def test_a_faulty_compiler_is_dropped_unless_it_was_asked_for(tmp_path, caplog, backend, reason):
    faulty = training.Execution(compile=True, backend=backend)
    fit(tmp_path / "dropped", execution=faulty, automatic=["compile"])
    (warning,) = warnings_in(caplog)
    assert "without compilation" in warning and reason in warning
    fit(tmp_path / "eager")
    assert_same_run(tmp_path / "dropped", tmp_path / "eager")
    with pytest.raises(RunError, match=f"{reason}.*--no-compile"):
        fit(tmp_path / "new" / "asked", execution=faulty)
    assert not (tmp_path / "new").exists()


def test_a_sound_compiler_is_kept(tmp_path, caplog):
    graphs = []
    sound = training.Execution(compile=True, backend=lambda graph, _: graphs.append(graph) or graph)
    fit(tmp_path / "compiled", execution=sound, automatic=["compile"])
    fit(tmp_path / "eager")
    assert graphs and not warnings_in(caplog)
    assert_same_run(tmp_path / "compiled", tmp_path / "eager", 1e-5)


def test_the_record_of_a_run_shows_the_speed_ups_that_it_had(train, monkeypatch):
    monkeypatch.setattr("fnrobust.config.building._execution._repays_compiling", lambda *_: True)
    monkeypatch.setattr("fnrobust.config.building._execution.cannot_compile", lambda device: None)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    result = train()
    assert result.status == 0 and result.err.count("Warning") == 1
    assert tomllib.loads((result.path / "config.toml").read_text())["execution"]["compile"] is False
    assert_same_run(result.path, train("--no-compile", out="eager").path)
    asked = train("--compile", out="asked")
    assert asked.status == 1 and not asked.path.exists()


class Waits(nn.Module):
    def forward(self, x):
        return x if x.sum().item() > -1e9 else -x


@pytest.mark.cuda
def test_a_graph_that_cannot_be_captured_is_dropped_unless_it_was_asked_for(tmp_path, caplog):
    gpu = {"world": World(device=torch.device("cuda", 0)), "deterministic": True, "epochs": 1}
    gpu.update(module=nn.Sequential(Waits(), tiny.module()), validation=None)
    graphed = training.Execution(cuda_graph=True)
    fit(tmp_path / "dropped", execution=graphed, automatic=["cuda_graph"], **gpu)
    (warning,) = warnings_in(caplog)
    assert "without the CUDA graph" in warning
    fit(tmp_path / "eager", **gpu)
    assert_same_run(tmp_path / "dropped", tmp_path / "eager")
    with pytest.raises(RunError, match="cuda_graph=false"):
        fit(tmp_path / "asked", execution=graphed, **gpu)


@pytest.mark.cuda
@pytest.mark.parametrize("size", [1, 2])
def test_graphs_are_automatic_without_compilation_and_on_several_gpus(toy, size):
    world = World(0, size, torch.device("cuda", 0))
    built = config.build(config.load(None, {"data.source": toy}), world=world)
    assert built.execution.cuda_graph and not built.execution.compile
    assert tuple(built.automatic) == ("cuda_graph",)


class Cramped(nn.Module):
    """Has memory for the gradient of only so many images in inference, and notes their counts."""

    def __init__(self, most, seen):
        super().__init__()
        self.most, self.note = most, lambda *pass_: seen.append(pass_)

    def forward(self, x):
        self.note(self.training, len(x))
        if not self.training and x.requires_grad and len(x) > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x


def cramped(most, seen):
    return nn.Sequential(Cramped(most, seen), tiny.module())


def figures(run):
    return [{k: pytest.approx(v) for k, v in row.items() if "val_" in k} for row in run.history]


def test_validation_halves_its_batch_before_the_first_step_and_gives_the_same(tmp_path, caplog):
    short = fit(tmp_path / "short", module=cramped(13, seen := []))
    assert [message.split()[-5] for message in warnings_in(caplog)] == ["24", "12"]
    assert seen.index((False, 12)) < seen.index((True, 16)) and seen.count((False, 48)) <= 2
    roomy = fit(tmp_path / "roomy", module=cramped(48, []))
    assert figures(short) == figures(roomy) and 0 < roomy.history[-1]["val_robust_accuracy"] < 1


def test_validation_takes_as_many_parts_as_training_and_no_more_than_fits(tmp_path, monkeypatch):
    def largest(out, **changes):
        fit(tmp_path / out, module=cramped(48, seen := []), epochs=1, **changes)
        return max(count for training, count in seen if not training)

    halves = {"validation": runs.Validation(SOURCE, attacks.fgsm(THREAT), batch_size=16)}
    assert largest("parts", execution=training.Execution(accumulate=2), **halves) == 8
    monkeypatch.setattr("fnrobust.speed.memory.available_bytes", lambda *_: 100_000)
    assert 2 < largest("small") < 100_000 / (16 * 3 * 8 * 8 * 4)


def test_a_validation_that_cannot_work_fails_before_any_step(tmp_path):
    def greedy(model, batch):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    module = cramped(48, seen := [])
    with pytest.raises(RunError, match="one image"):
        fit(tmp_path / "run", module=module, validation=runs.Validation(SOURCE, metrics=greedy))
    assert (True, 16) not in seen and not (tmp_path / "run").exists()


def test_a_run_that_fails_at_its_first_step_leaves_no_folder(cli, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fnrobust.runs.loop.stepper.Stepper.step", lambda *_: torch.empty(2**60))
    for command in (["train"], ["train", "--out=a/b"], ["sweep", "--grid=seed=0", "--out=c"]):
        assert cli(*command, "--data", toy).status == 1 and not list(tmp_path.iterdir())


class Detached(nn.Module):
    def forward(self, x):
        return x.detach()


class Rounded(nn.Module):
    def forward(self, x):
        return (255 * x).round() / 255


@pytest.mark.parametrize(
    ("front", "attack"),
    [
        (Detached(), attacks.pgd(THREAT, steps=2)),
        (Rounded(), attacks.apgd(THREAT, steps=2, random_start=True)),
        (nn.Identity(), lambda score, x, key: x),
    ],
)
def test_a_validation_attack_that_did_nothing_gives_no_robust_figure(
    tmp_path, caplog, front, attack
):
    module = nn.Sequential(front, tiny.module())
    run = fit(tmp_path, module=module, validation=runs.Validation(SOURCE, attack))
    last = run.history[-1]
    assert last["val_accuracy"] > 0.3 and last["val_robust_accuracy"] is None
    assert caplog.text.count("attack did nothing") == 1 and run.best is None


def test_a_radius_of_zero_and_an_attack_with_no_gradient_are_still_reported(tmp_path):
    def last(out, attack):
        module, validation = (
            nn.Sequential(Rounded(), tiny.module()),
            runs.Validation(SOURCE, attack),
        )
        return fit(tmp_path / out, module=module, validation=validation).history[-1]

    zero = last("zero", attacks.pgd(attacks.linf(0), steps=1))
    assert zero["val_robust_accuracy"] == zero["val_accuracy"] > 0.3
    square = last("square", attacks.square(attacks.linf(0.1), queries=30))
    assert square["val_robust_accuracy"] < square["val_accuracy"]


def test_a_training_attack_that_did_nothing_gives_no_robust_figure(tmp_path, caplog):
    idle = PLAIN._replace(objective=training.adversarial(lambda score, x, key: x))
    assert fit(tmp_path, method=idle).history[-1]["train_robust_accuracy"] is None
    assert caplog.text.count("returned the images unchanged") == 1


def test_validation_matches_fgsm_in_plain_pytorch(tmp_path):
    validation = runs.Validation(SOURCE, attacks.fgsm(THREAT, noise=0), batch_size=7)
    run = fit(tmp_path, validation=validation)
    model, y = run.module("last"), torch.from_numpy(LABELS)
    x = (torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255).requires_grad_()
    nn.functional.cross_entropy(model(x), y).backward()
    right = model(x).argmax(1) == y
    robust = right & (model((x + 0.05 * x.grad.sign()).clamp(0, 1)).argmax(1) == y)
    assert robust.sum() < right.sum()
    assert run.history[-1]["val_robust_accuracy"] == pytest.approx(robust.sum().item() / 48)


def test_logits_that_are_not_numbers_are_never_robust(tmp_path):
    poisoned = runs.Validation(SOURCE, lambda score, x, key: x * torch.nan)
    last = fit(tmp_path, validation=poisoned).history[-1]
    assert last["val_accuracy"] > 0.3 and last["val_robust_accuracy"] == 0


class Straight(torch.autograd.Function):
    """Rounding with the gradient of the identity, written in the style that vmap refuses."""

    @staticmethod
    def forward(context, x):
        return (x * 32).round() / 32

    @staticmethod
    def backward(context, grad):
        return grad


class Bpda(nn.Module):
    def forward(self, x):
        return Straight.apply(x)


def test_members_with_a_custom_autograd_function_train_in_turn(tmp_path, capsys):
    method = training.Method(training.adversarial(attacks.fgsm(THREAT)), optim.sgd(0.05))

    def make(point):
        module = nn.Sequential(Bpda(), tiny.module(point["seed"]))
        return experiment(module=module, method=method, epochs=1, **point)

    runs.sweep(make, {"seed": [0, 1]}, tmp_path / "sweep", world=World())
    assert "train in turn" in capsys.readouterr().out
    runs.fit(make({"seed": 1}), tmp_path / "alone", world=World())
    assert_same_run(tmp_path / "sweep" / "seed=1", tmp_path / "alone")


def test_methods_written_inside_make_stack_unless_they_capture_other_values(tmp_path, capsys):
    def make(point):
        eps = point["eps"]

        def method(lr):
            attack = attacks.fgsm(attacks.linf(eps))
            return training.Method(training.adversarial(attack), optim.sgd(lr))

        return experiment(method=method, settings={"lr": point["lr"]}, epochs=1, validation=None)

    runs.sweep(make, {"eps": [0.02, 0.2], "lr": [0.1, 0.05]}, tmp_path / "sweep", world=World())
    assert capsys.readouterr().out.count("Training together") == 2
    runs.fit(make({"eps": 0.2, "lr": 0.05}), tmp_path / "alone", world=World())
    assert_same_run(tmp_path / "sweep" / "eps=0.2,lr=0.05", tmp_path / "alone", 1e-4)


def test_names_with_control_characters_stay_text(tmp_path, capsys):
    loud = replace(experiment(epochs=1), introduction=["Data: \x1b]0;title\x07"])
    runs.fit(loud, tmp_path, world=World())
    for text in (capsys.readouterr().out, (tmp_path / "log.txt").read_text("utf-8")):
        assert "\x1b" not in text and "\\x1b]0;title" in text
