import dataclasses
import inspect
import json
import pickle
import sys

import channels
import numpy as np
import pytest
import torch
import toys
import typer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fnrobust
from fnrobust import InputError, RunError, attacks, runs
from fnrobust.cli import app

EPS = 0.08
X, Y = channels.tensors()
ROBUST = channels.robust(X, Y, EPS)
CORRECT = channels.robust(X, Y, 0)
PGD = {"suite": "pgd", "eps": EPS, "quiet": True}

PARTS = """from fnrobust import attacks


def brightness(eps):
    return Brightness(eps)


class Brightness(attacks.ThreatModel):
    '''Each channel may be shifted as a whole.'''

    def project(self, z, x):
        return (x + (z - x).mean((2, 3), keepdim=True).clamp(-self.eps, self.eps)).clamp(0, 1)

    def ascend(self, grad):
        return grad.mean((2, 3), keepdim=True).sign().expand_as(grad)

    def size(self, delta):
        return delta.abs().amax((1, 2, 3))


def one_step(threat):
    return attacks.pgd(threat, steps=STEPS, step_size=threat.eps * SHARE, start="none")


STEPS, SHARE = 1, 1.0
"""


def test_the_closed_form_leaves_something_to_find():
    assert 5 < ROBUST.sum() < CORRECT.sum() - 5


def test_importing_the_package_stays_free_of_torch():
    code = "import sys, fnrobust; assert 'torch' not in sys.modules; print(dir(fnrobust))"
    assert "'evaluate'" in toys.run(sys.executable, "-c", code)
    assert fnrobust.attacks is attacks and not hasattr(fnrobust, "nothing")


@pytest.mark.parametrize("name", ["train", "sweep", "evaluate", "compare", "export", "info"])
def test_every_flag_is_a_keyword(name):
    options = typer.main.get_command(app).commands[name].params
    flags = {o.opts[0][2:].replace("-", "_") for o in options if o.opts[0].startswith("--")}
    assert flags and flags <= inspect.signature(getattr(fnrobust, name)).parameters.keys()


@pytest.mark.parametrize(
    "data",
    [
        lambda: (X, Y),
        lambda: (X.numpy(), Y.numpy()),
        lambda: toys.images(40, 3),
        lambda: TensorDataset(X, Y),
        lambda: DataLoader(TensorDataset(X, Y), batch_size=7),
        lambda: zip(X.split(9), Y.split(9), strict=True),
    ],
    ids=["tensors", "arrays", "uint8", "dataset", "loader", "iterator"],
)
def test_every_kind_of_data_gives_the_closed_form_and_a_row_for_every_image(data):
    model = channels.model().train()
    report = fnrobust.evaluate(model, data(), **PGD)
    assert (report.n, report.clean_correct) == (40, CORRECT.sum())
    assert report.robust_correct == ROBUST.sum() and model.training
    assert report.x_adv.shape == X.shape and (report.x_adv - X).abs().max() <= EPS + 1e-6
    assert torch.equal(model(report.x_adv).argmax(1) == Y, ROBUST)
    assert torch.equal(report.x_adv[ROBUST], X[ROBUST])


def test_every_kind_of_subject_gives_the_closed_form(tmp_path):
    (tmp_path / "net.py").write_text(channels.SOURCE)
    model, name = channels.model(), f"{tmp_path}/net.py:make"
    blank = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    before = blank[1].weight.clone()
    checkpoint = runs.Checkpoint(
        None, fnrobust.data.Preprocess(size=8), ("0", "1", "2"), model.state_dict()
    )
    runs.save_checkpoint(tmp_path / "c.safetensors", checkpoint)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    for subject, more in [
        (lambda x: x.sum((2, 3)) / 4, {}),
        (name, {}),
        (None, {"model": name}),
        (blank, {"weights": tmp_path / "w.pt"}),
        (checkpoint, {"model": blank}),
        (tmp_path / "c.safetensors", {"model": blank}),
    ]:
        assert fnrobust.evaluate(subject, (X, Y), **PGD, **more).robust_correct == ROBUST.sum()
    assert torch.equal(blank[1].weight, before)


def test_a_run_from_python_objects_is_evaluated_compared_and_exported(tmp_path):
    splits = {"train": channels.tensors(64, 0), "test": (X, Y)}
    settings = {"optimizer.lr": 0.0, "execution.device": "cpu"}
    run = fnrobust.train(
        model=channels.model(),
        data=splits,
        eps=EPS,
        epochs=1,
        out=tmp_path,
        set=settings,
        quiet=True,
    )
    report = fnrobust.evaluate(run, suite="pgd")
    assert report.robust_correct == ROBUST.sum() and report.threat["eps"] == EPS
    assert fnrobust.compare([run, report], suite="pgd").differences[0]["robust"]["difference"] == 0
    program = torch.export.load(fnrobust.export(run).program).module()
    torch.testing.assert_close(program(X), channels.model()(X))
    with pytest.raises(InputError, match="--data"):
        fnrobust.evaluate(run.out, model=channels.model())


def test_inputs_that_are_no_images_or_have_another_box_reach_the_model_as_they_are():
    flat = fnrobust.evaluate(channels.model()[1], (X.flatten(1), Y), **PGD)
    assert flat.robust_correct == ROBUST.sum() and flat.x_adv.shape == (40, 192)
    threat = attacks.linf(2 * EPS, box=(-1, 1))
    wide = fnrobust.evaluate(channels.model(), (2 * X - 1, Y), norm=threat, suite="pgd")
    assert wide.robust_correct == ROBUST.sum() and "Robustness" in wide._repr_html_()
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        fnrobust.evaluate(channels.model(), (2 * X - 1, Y), **PGD)


def test_a_radius_for_each_example():
    radii = torch.tensor([0.0, 0.5]).repeat(20)
    report = fnrobust.evaluate(channels.model(), (X, Y), eps=radii, suite="pgd")
    assert report.robust_correct == CORRECT[::2].sum() and "from 0 to 0.5" in str(report)


def test_a_threat_model_and_an_attack_from_a_file(cli, tmp_path):
    (tmp_path / "net.py").write_text(channels.SOURCE)
    (parts := tmp_path / "Parts.py").write_text(PARTS)
    np.savez(tmp_path / "x.npz", **dict(zip(("images", "labels"), toys.images(40, 3), strict=True)))
    given = [f"{tmp_path}/net.py:make", "--data", tmp_path / "x.npz", f"--eps={EPS}"]
    given += [f"--norm={parts}:brightness", "--json", tmp_path / "r.json"]
    result = cli("evaluate", *given, f"--suite={parts}:one_step,pgd", "--radii=0.02")
    assert result.status == 0, result.err
    report = fnrobust.Report.load(tmp_path / "r.json")
    assert [s["name"] for s in report.stages][-2:] == [f"{parts}:one_step", "pgd"]
    assert report.stages[-2]["robust_correct"] == ROBUST.sum()
    assert report.curve[0]["robust_correct"] == channels.robust(X, Y, 0.02).sum()
    assert report.threat["norm"] == "brightness"
    for flag, message in (
        (f"--suite={parts}:two_steps", "Did you mean 'one_step'"),
        (f"--norm={parts}:one_step", "failed at line"),
        (f"--html={parts}", "part of the input"),
    ):
        result = cli("evaluate", *given, "--suite=pgd", flag)
        assert result.status == 2 and message in result.err


def test_a_list_mixes_suites_and_attacks():
    own = attacks.pgd(attacks.linf(EPS), steps=1)
    report = fnrobust.evaluate(
        channels.model(), (X[:8], Y[:8]), eps=EPS, suite=[own, "short", "pgd"]
    )
    assert [stage["name"] for stage in report.stages][1:] == ["apgd-ce", "apgd-t", "pgd"]
    assert report.robust_correct == ROBUST[:8].sum()


@pytest.mark.parametrize("changed", ["model", "attack", "journal", "cache"])
def test_an_interrupted_evaluation_never_gives_a_stale_figure(changed, tmp_path, monkeypatch):
    """The first attempt has a model or an attack under which nothing falls."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hook = "model.register_forward_pre_hook(lambda _, x: 2 * x[0].detach() - x[0])"
    masked = channels.SOURCE.replace("return model", f"{hook}\n    return model")
    stop = "\n\ndef stop(threat):\n    def attack(score, x, key):\n"
    stop += "        import os\n        if os.environ.get('STOP'):\n"
    stop += "            raise KeyboardInterrupt\n        return x\n    return attack\n"
    net, parts = tmp_path / "net.py", tmp_path / "parts.py"
    net.write_text(masked if changed == "model" else channels.SOURCE)
    parts.write_text(PARTS.replace("1, 1.0", "1, 1e-4" if changed == "attack" else "1, 1.0") + stop)
    call = {"suite": f"{parts}:one_step,{parts}:stop", "eps": EPS, "quiet": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("STOP", "1")
        fnrobust.evaluate(f"{net}:make", (X, Y), **call)
    (journal,) = (tmp_path / "cache").rglob("*.sqlite")
    net.write_text(channels.SOURCE)
    parts.write_text(PARTS + stop)
    if changed == "journal":
        journal.write_bytes(b"damaged" * 1000)
    if changed == "cache":
        monkeypatch.setenv("XDG_CACHE_HOME", str(net))  # Nothing can be made below a file.
    assert fnrobust.evaluate(f"{net}:make", (X, Y), **call).robust_correct == ROBUST.sum()


def test_images_are_read_a_batch_at_a_time(monkeypatch):
    read, sizes = fnrobust.data.LazyImages.__getitem__, []

    def counted(self, rows):
        sizes.append((images := read(self, rows)).numel())
        return images

    monkeypatch.setattr(fnrobust.data.LazyImages, "__getitem__", counted)
    large = X.repeat_interleave(24, 2).repeat_interleave(24, 3)
    dataset = torch.utils.data.ConcatDataset([TensorDataset(large, Y)] * 10)
    report = fnrobust.evaluate(lambda x: x.mean((2, 3)), dataset, suite="clean", batch_size=50)
    assert report.clean_correct == 10 * CORRECT.sum() and 0 < max(sizes) < 5 * large.numel()


def test_a_module_takes_the_weights_and_the_normalisation_of_a_checkpoint():
    turned = fnrobust.models.Normalized(channels.model(), (0.0, 0.0, 9.0), (1.0, 1.0, 1.0))
    weights = {**dict(turned.named_parameters()), **dict(turned.named_buffers())}
    checkpoint = runs.Checkpoint(None, fnrobust.data.Preprocess(), ("0", "1", "2"), weights)
    report = fnrobust.evaluate(checkpoint, (X, Y), model=channels.model(), suite="clean")
    assert report.examples["predictions"] == X[:, :2].sum((2, 3)).argmax(1).tolist()


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_a_timm_model_sees_images_as_its_configuration_says(tmp_path, monkeypatch, mode):
    import timm

    settings = timm.models.get_pretrained_cfg("test_resnet")
    settings = dataclasses.replace(settings, crop_mode=mode, input_size=(3, 32, 32))
    for name in ("test_resnet", f"test_resnet.{settings.tag}"):
        monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, name, settings)
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), tmp_path / "w.pt")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 71, 3), np.uint8))
    for name in "ab":
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "wide.png")
    report = fnrobust.evaluate("test_resnet", tmp_path, weights=tmp_path / "w.pt", suite="clean")
    theirs = timm.data.resolve_data_config(settings.to_dict())
    expected = timm.data.create_transform(**theirs, normalize=False)(image)
    torch.testing.assert_close(report.x_adv[0], expected / 255)


def test_a_report_saves_prints_and_travels(tmp_path):
    names = ["<b>x</b>", "\x1b[2Jy", "$z$"]
    report = fnrobust.evaluate(channels.model(), (X, Y), classes=names, **PGD)
    for name in ("r.json", "r.HTML", "r.npz"):
        report.save(tmp_path / "new" / name)
    saved = json.loads((tmp_path / "new/r.json").read_text("utf-8"))
    again = fnrobust.Report.load(tmp_path / "new/r.json")
    assert saved["robust_correct"] == ROBUST.sum() and str(again) == str(report)
    assert f"{int(ROBUST.sum())} of 40" in str(report) and "\x1b" not in str(report)
    for page in ((tmp_path / "new/r.HTML").read_text("utf-8"), report._repr_html_()):
        assert "&lt;b&gt;x" in page and "<b>" not in page and page.count("data:image/png") == 24
    assert "<html" not in report._repr_html_()
    assert np.array_equal(np.load(tmp_path / "new/r.npz")["images"], report.x_adv)
    attacked = fnrobust.evaluate(channels.model(), tmp_path / "new/r.npz", suite="clean")
    assert attacked.clean_correct == ROBUST.sum()
    assert torch.equal(pickle.loads(pickle.dumps(report)).x_adv, report.x_adv)
    with pytest.raises(InputError, match="holds no images"):
        again.save(tmp_path / "r.npz")
    with pytest.raises(InputError, match=r"\.html"):
        report.save(tmp_path / "r.docx")


def test_the_figures_survive_a_full_disk():
    with pytest.raises(RunError, match=rf"(?s)No space left.* {int(ROBUST.sum())} of 40"):
        fnrobust.evaluate(channels.model(), (X, Y), json="/dev/full", **PGD)


def test_a_limit_spreads_over_sorted_classes():
    order = Y.argsort(stable=True)
    report = fnrobust.evaluate(channels.model(), (X[order], Y[order]), limit=10, **PGD)
    assert report.n == 10 and set(report.examples["labels"]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("subject", "more", "message"),
    [
        (3, {}, "The subject must be"),
        (channels.model(), {"model": "resnet18"}, "a model already"),
        (channels.model(), {"norm": attacks.linf(0.1), "eps": 0.1}, "radius already"),
        (channels.model(), {"option": {"width": 2}}, "--option"),
        (channels.model(), {"checkpoint": "last"}, "--checkpoint"),
        (channels.model(), {"classes": ["a", "b"]}, "2 classes are named"),
        (channels.model(), {"norm": lambda eps: eps, "eps": 0.1}, "must return a ThreatModel"),
        (channels.model(), {"norm": attacks.linf}, "--eps"),
        (channels.model(), {"limit": 0}, "--limit"),
        (lambda x: x, {"normalization": "half"}, "needs a module"),
    ],
)
def test_mistakes_are_named(subject, more, message):
    with pytest.raises(InputError, match=message):
        fnrobust.evaluate(subject, (X, Y), **more)


@pytest.mark.slow
def test_two_processes_from_python_return_the_same_report():
    alone = fnrobust.evaluate(channels.model(), (X, Y), **PGD)
    shared = fnrobust.evaluate(channels.model(), (X, Y), devices=2, **PGD)
    assert shared.examples == alone.examples and shared.robust_correct == ROBUST.sum()
    torch.testing.assert_close(shared.x_adv, alone.x_adv)
    with pytest.raises(InputError, match="top level of a file"):
        fnrobust.evaluate(lambda x: x, (X, Y), devices=2)
