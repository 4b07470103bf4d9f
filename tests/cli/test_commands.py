import json
import shutil
import sys

import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file, save_file

from fnrobust import data, models, runs

FACTORY = """from torch import nn
def make():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 3))
"""


@pytest.fixture
def report(cli, tmp_path):
    def run(*args, name="report.json"):
        result = cli("evaluate", "--suite=pgd", "--device=cpu", *args, "--json", tmp_path / name)
        assert result.status == 0, result.err
        return json.loads((tmp_path / name).read_text("utf-8"))

    return run


def test_a_run_brings_its_threat_model_and_test_data(report, trained):
    found = report(trained)
    assert (found["n"], found["data"]["split"], found["threat"]["eps_as_given"]) == (
        24,
        "test",
        "8/255",
    )
    assert "best.safetensors" in found["model"]["weights"] and found["title"] == "PGD-50"
    assert [c["name"] for c in found["per_class"]] == toys.CLASSES
    assert sum(c["robust_correct"] for c in found["per_class"]) == found["robust_correct"]
    hashes = {
        report(trained, "--checkpoint=last", flag)["hashes"]["weights"]
        for flag in ("--ema", "--no-ema")
    }
    assert len(hashes) == 2 and report(trained, "--limit=5", "--eps=0.031")["n"] == 5


def test_saved_adversarial_images_give_the_reported_count(report, trained, tmp_path):
    found = report(trained, "--eps=0.1", "--adversarial", tmp_path / "z.npz")
    saved, module = (
        np.load(tmp_path / "z.npz"),
        runs.load_checkpoint(trained / "best.safetensors").module(),
    )
    correct = module(torch.from_numpy(saved["images"])).argmax(1).numpy() == saved["labels"]
    assert correct.sum() == found["robust_correct"] < found["clean_correct"]


def test_a_run_with_no_test_split_is_evaluated_on_what_it_held_out(train, report, tmp_path):
    run = train(data__source=toys.write_folders(tmp_path / "images", 60)).path
    found = report(run)
    assert found["n"] == 6 and "no test split" in found["warnings"][0]
    toys.write_folders(tmp_path / "other", names=("ant", "bee", "cat"))
    shutil.rmtree(tmp_path / "other" / "ant")
    assert set(report(run, "--data", tmp_path / "other")["examples"]["labels"]) == {1, 2}


def test_foreign_weights_load_strictly_with_their_classes(cli, report, tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    name, folder = f"{tmp_path}/net.py:make", toys.write_folders(tmp_path / "images")
    weights = models.create_model(models.ModelSpec(name), seed=5).state_dict()
    torch.save(
        {"model": {f"module._orig_mod.{k}": v for k, v in weights.items()}}, tmp_path / "w.pt"
    )
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfcat\r\nant\r\nbee\r\n\r\n")
    given = ["--model", name, "--weights", tmp_path / "w.pt", "--data", folder]
    plain, named = report(*given), report(*given, "--classes", tmp_path / "classes.txt")
    assert (plain["examples"]["labels"][0], named["examples"]["labels"][0]) == (0, 1)
    assert plain["hashes"]["weights"] != report(name, "--data", folder)["hashes"]["weights"]
    del weights["2.bias"]
    torch.save(weights, tmp_path / "w.pt")
    assert "Missing: 2.bias" in cli("evaluate", *given).err


def test_preprocessing_can_be_turned_off_and_the_class_count_follows_the_weights(report, tmp_path):
    spec = models.ModelSpec("test_resnet", 3)
    save_file(models.create_model(spec).state_dict(), tmp_path / "w.safetensors")
    folder = toys.write_folders(tmp_path / "images", 3, side=160)
    given = [
        "test_resnet",
        "--weights",
        tmp_path / "w.safetensors",
        "--data",
        folder,
        "--suite=clean",
    ]
    assert "--no-preprocess" in report(*given)["warnings"][0]
    found = report(*given, "--no-preprocess", "--normalization=none")
    assert found["preprocessing"]["size"] is None and found["model"]["normalization"] == "none"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--eps=8"], "8/255"),
        (["--suite=standrad"], "Did you mean 'standard'"),
        (["--suite=clean", "--radii=0.1"], "--radii would have no effect"),
        (["--suite=clean", "--eps=0.1"], "--eps would have no effect"),
        (["--suite=clean", "--norm=l2"], "--norm would have no effect"),
        (["--norm=l3"], "Unknown norm"),
        (["--checkpoint=first"], "Unknown checkpoint"),
        (["--normalization=half"], "carries its own"),
        (["--json=/dev/null/x.json"], "Cannot write"),
        (["--precision=float16"], "Unknown precision"),
    ],
)
def test_mistakes_in_an_evaluation_are_named(cli, trained, args, message):
    result = cli("evaluate", trained, *args)
    assert result.status == 2 and message in result.err


def test_truncated_foreign_and_later_checkpoints_are_named(cli, trained, tmp_path):
    content, path = (trained / "best.safetensors").read_bytes(), tmp_path / "c.safetensors"
    later = content.replace(b'format_version\\": 3', b'format_version\\": 9', 1)
    for changed, message in (
        (content[:-9], "truncated"),
        (b"", "not a checkpoint"),
        (later, "Upgrade"),
    ):
        path.write_bytes(changed)
        assert message in cli("evaluate", path).err
    save_file(load_file(trained / "best.safetensors"), path)
    assert "--weights" in cli("evaluate", path).err


def test_compare_tests_on_the_shared_examples(cli, report, train, trained, tmp_path):
    poor = train(optimizer__lr=0, validation__every=0, train__seed=1).path
    first, second = report(trained, name="a.json"), report(poor, "--limit=20", name="b.json")
    assert (
        cli(
            "compare", tmp_path / "a.json", tmp_path / "b.json", "--json", tmp_path / "c.json"
        ).status
        == 0
    )
    (found,) = json.loads((tmp_path / "c.json").read_text("utf-8"))["differences"]
    right = np.equal(first["examples"]["clean_predictions"], first["examples"]["labels"])[:20].sum()
    assert found["clean"]["difference"] == (second["clean_correct"] - right) / 20
    assert found["clean"]["significant"] and found["shared_examples"] == 20
    same = cli("compare", trained, trained, "--suite=pgd").out
    assert "not significant" in same and "100.00% of images; soft cross-entropy" in same
    report(trained, "--eps=0.2", name="b.json")
    assert "attacked differently" in cli("compare", tmp_path / "a.json", tmp_path / "b.json").out


def test_compare_gives_no_robust_figure_without_an_attack(cli, report, trained, tmp_path):
    report(trained, name="pgd.json")
    for other, unmeasured in ((trained, 2), (tmp_path / "pgd.json", 1)):
        result = cli("compare", trained, other, "--suite=clean", "--json", tmp_path / "c.json")
        found = json.loads((tmp_path / "c.json").read_text("utf-8"))
        row, (difference,) = found["rows"][0], found["differences"]
        assert (row["attack"], row["robust_accuracy"]) == ("No attack", None)
        assert "clean" in difference and "robust" not in difference
        assert result.out.count("unmeasured") == unmeasured
    refused = cli("compare", trained, trained, "--suite=clean", "--eps=0.1")
    assert refused.status == 2 and "--eps would have no effect" in refused.err


def test_compare_averages_a_sweep_over_its_seeds(cli, toy, tmp_path):
    cli(
        "sweep",
        *toys.flags(toy, tmp_path, train__epochs=1),
        "--grid=seed=0,1,2",
        "--grid=optimizer.lr=0,0.01",
    )
    output = cli("compare", tmp_path, "--limit=20", "--suite=pgd").out
    assert "optimizer.lr=0.01 against optimizer.lr=0" in output and "Welch" in output


def test_exports_load_without_fnrobust(cli, train, tmp_path):
    run = train(model__normalization="half").path
    assert cli("export", run).status == 0 and "already holds" in cli("export", run).err
    x = torch.rand(5, 3, 8, 8)
    torch.save(
        (x, runs.load_checkpoint(run / "best.safetensors").module()(x)), tmp_path / "case.pt"
    )
    code = f"""import sys, torch
sys.modules["fnrobust"] = None
x, logits = torch.load(r"{tmp_path}/case.pt")
program = torch.export.load(r"{run}/export/model.pt2").module()
torch.testing.assert_close((program(x), program(x[:1])), (logits, logits[:1]))
assert "conv1.weight" in torch.load(r"{run}/export/weights.pt", weights_only=True)"""
    toys.run(sys.executable, "-c", code)


def test_info_describes_models_checkpoints_and_data(cli, trained, toy):
    assert "11,689,512" in cli("info", "resnet18").out
    assert "[red]z" in cli("info", trained).out and "106" in cli("info", toy).out
    assert "6,000" in cli("info", "fashion-mnist-sample").out
    assert "Did you mean" in cli("info", "resnet81").err


@pytest.mark.slow
def test_the_page_in_a_real_browser(report, trained, tmp_path):
    from playwright.sync_api import sync_playwright

    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    found = report(trained, "--eps=0.1", "--radii=0.05,0.2", "--html", tmp_path / "page.html")
    with sync_playwright() as driver:
        page, requests = driver.chromium.launch(executable_path=browser).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert f"{found['robust_accuracy']:.2%}" in page.inner_text("#robust")
        assert "<b>x</b>" in page.inner_text("#classes") and page.locator("b").count() == 0
        assert page.locator("svg").count() == 4
        assert set(page.evaluate("[...document.images].map(i => i.naturalWidth)")) == {8}
        assert all(url.startswith(("file:", "data:")) for url in requests)


@pytest.mark.slow
def test_an_undefended_model_has_no_robustness(cli, report, tmp_path):
    assert cli("train", "--attack=none", "--out", tmp_path / "run").status == 0
    found = report(tmp_path / "run", "--suite=standard", "--limit=200", "--no-compile")
    assert found["clean_accuracy"] > 0.8 and found["robust_accuracy"] <= 0.005


@pytest.mark.slow
def test_pretrained_weights_fine_tune_on_class_folders_with_one_command(cli, tmp_path):
    folder = toys.write_folders(tmp_path / "images", 120, side=32)
    given = ["--model=resnet18.a1_in1k", "--pretrained", "--data", folder, "--batch-size=16"]
    assert cli("train", *given, "--epochs=4", "--eps=1/255", "--out", tmp_path / "run").status == 0
    checkpoint = runs.load_checkpoint(tmp_path / "run" / "last.safetensors")
    published = models.create_model(models.ModelSpec("resnet18.a1_in1k", 3), pretrained=True)
    assert (checkpoint.weights["model.conv1.weight"] - published.conv1.weight).abs().max() < 0.02
    history = toys.rows(tmp_path / "run")
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    assert checkpoint.preprocess == data.Preprocess(size=(32, 32))


def test_a_vit_is_evaluated_at_another_size_and_blurpool_is_rebuilt(report, tmp_path):
    folder = toys.write_folders(tmp_path / "images", 3, side=32)
    for name, blurpool, more in (("test_vit", False, ["--size=64"]), ("test_resnet", True, [])):
        module = models.create_model(models.ModelSpec(name, 3, size=(160, 160), blurpool=blurpool))
        torch.save(module.state_dict(), tmp_path / "w.pt")
        found = report(
            name, "--weights", tmp_path / "w.pt", "--data", folder, "--suite=clean", *more
        )
        assert found["preprocessing"]["size"] == [160 if blurpool else 64] * 2


def test_training_images_are_known_wherever_they_lie(train, report, toy, tmp_path):
    copy = shutil.copy(toy / "train.npz", tmp_path / "copy.npz")
    assert report(train(out="a").path, "--data", copy)["data"]["split"] == "held-out"
    run = train(out="b", data__source=copy, data__val=toy / "test.npz").path
    assert "trained on these images" in report(run)["warnings"][0]
    assert "trained on" not in str(report(run, "--data", toy / "test.npz")["warnings"])


@pytest.mark.parametrize("name", ["run/best.safetensors", "run/metrics.jsonl", "data/test.npz"])
def test_an_output_never_replaces_an_input(cli, trained, toy, tmp_path, name):
    run, source = (
        shutil.copytree(trained, tmp_path / "run"),
        shutil.copytree(toy, tmp_path / "data"),
    )
    before = (tmp_path / name).read_bytes()
    result = cli("evaluate", run, "--data", source, "--adversarial", tmp_path / name)
    assert "part of the input" in result.err and (tmp_path / name).read_bytes() == before


def test_compare_tests_only_like_against_like(cli, report, trained, tmp_path):
    toys.write_folders(tmp_path / "images", names=("café",) * 3)
    files = sorted(tmp_path.glob("images/*/*"))
    for name, file, suite in (("a", 0, "apgd-ce"), ("b", 1, "apgd-ce"), ("c", 0, "apgd-dlr")):
        (tmp_path / "list.txt").write_text(str(files[file]))
        chosen = ["--data", tmp_path / "images", "--files", tmp_path / "list.txt"]
        report(trained, *chosen, f"--suite={suite}", name=f"{name}.json")
    assert "different examples" in cli("compare", tmp_path / "a.json", tmp_path / "b.json").out
    assert "attacked differently" in cli("compare", tmp_path / "a.json", tmp_path / "c.json").out


def test_damaged_and_foreign_json_is_named(cli, report, trained, tmp_path):
    found = report(trained)
    del found["clean_correct"]
    (tmp_path / "report.json").write_text(json.dumps(found))
    (tmp_path / "summary.json").write_text("[]")
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "metrics.jsonl").write_text('{"epo')
    for item in (tmp_path / "report.json", tmp_path, run):
        result = cli("compare", item, trained, "--suite=pgd")
        assert result.status == 2 and " is not " in result.err


def test_a_sweep_refuses_an_axis_given_twice_and_the_folder_of_another(cli, toy, tmp_path):
    command = ["sweep", "--data", toy, "--out", tmp_path, "--grid=seed=0,1"]
    assert "each axis once" in cli(*command, "--grid=train.seed=2,3").err
    (tmp_path / "summary.json").write_text("{}")
    assert "another sweep" in cli(*command).err
