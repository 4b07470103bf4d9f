"""Frozen layers, LoRA, and runs that outlive the files which they began from."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import toys
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models import SwinTransformer, VisionTransformer

import fnrobust
from fnrobust import InputError, config, data, models, optim, runs, training
from fnrobust.models.lora import add_lora, merged
from fnrobust.models.statistics import frozen_norms

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = tiny.batch().x
SHORT = {"validation.steps": 1, "data.limit": 32, "optimizer.lr": 0.01, "execution.device": "cpu"}
CLEAN = training.Method(training.standard(), optim.sgd(0.1))


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def normed(norm=nn.BatchNorm2d):
    """A network whose norm has statistics of its own already."""
    layers = nn.Conv2d(3, 4, 3, 2, 1), norm(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3)
    network = nn.Sequential(*layers)
    network(X * 3)
    return network


def fitted(toy, out, settings, **keywords):
    keywords = {"attack": "fgsm", "epochs": 1, "batch_size": 16, "quiet": True, **keywords}
    return fnrobust.train(data=toy, out=out, set={**SHORT, **settings}, **keywords)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d,
        lambda width: nn.BatchNorm2d(width, affine=False),
        lambda width: nn.InstanceNorm2d(width, affine=True, track_running_stats=True),
        lambda width: nn.utils.parametrizations.spectral_norm(nn.Conv2d(width, width, 1)),
    ],
)
def test_a_frozen_layer_trains_as_it_infers(norm, copy):
    network = normed(norm)
    network[:4].requires_grad_(False)
    params, buffers, apply = models.check_model(network, X, train=True, copy=copy).model
    logits, after = apply(params, buffers, X, train=True)
    assert network[1].training
    torch.testing.assert_close((logits, after), (network.eval()(X), buffers), rtol=0, atol=0)


def test_which_layers_are_frozen():
    head = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Linear(3, 3))
    probe = nn.Sequential(normed().requires_grad_(False), head)
    assert frozen_norms(probe) == ["0.1"]  # The norm in the head is there to be measured.
    probe[0][1].bias.requires_grad_()
    assert frozen_norms(probe) == []
    models.freeze(network := normed(), ["features", "!statistics"])
    assert frozen_norms(network) == [] and not network[1].weight.requires_grad
    add_lora(network := normed(lambda width: nn.BatchNorm2d(width, affine=False)), 1, "weights", 0)
    assert frozen_norms(network) == ["1"]


@pytest.mark.parametrize("settings", [{"model.freeze": "features"}, {"model.lora": 2}, {}], ids=str)
def test_a_run_leaves_frozen_statistics_alone(toy, tmp_path, settings):
    network = normed()
    network[1].requires_grad_(bool(settings))
    run = fitted(toy, tmp_path / "run", settings, model=network)
    for ema in (False, True):
        trained = run.module("last", ema=ema)
        torch.testing.assert_close(trained[1].state_dict(), network[1].state_dict(), rtol=0, atol=0)
        assert torch.equal(trained[0].weight, network[0].weight) == ("model.freeze" in settings)


def test_frozen_statistics_can_be_updated(toy, tmp_path):
    network = normed()
    network[1].requires_grad_(False)
    run = fitted(toy, tmp_path / "run", {"model.frozen_statistics": "update"}, model=network)
    assert run.module("last", ema=False)[1].num_batches_tracked == 1 + 2
    assert frozen_norms(network) == ["1"]


def test_a_state_that_updated_frozen_statistics_goes_on_doing_so(toy, tmp_path):
    source, network = data.open_source(toy / "test.npz"), normed()
    network[1].requires_grad_(False)

    def batches_seen(epochs):
        loader = data.Loader(source, 12, data.default_preprocess(source), workers=0)
        experiment = runs.Experiment(module=network, method=CLEAN, loader=loader, epochs=epochs)
        run = runs.fit(experiment, tmp_path, resume="if-exists", progress=False)
        return run.state.buffers["1.num_batches_tracked"] - 1

    models.freeze(updating := normed(), ["1", "!statistics"])
    frozen, network = network, updating
    assert batches_seen(1) == 2
    network = frozen
    assert [batches_seen(2), batches_seen(3)] == [4, 6]


def from_timm(name, **options):
    options = {"embed_dim": 8, "num_heads": 2, "patch_size": 4, **options}
    return models.create_model(models.ModelSpec(name, size=8, options=options))


ATTENDING = {
    "swin": lambda: SwinTransformer([2, 2], 8, [2], [2], [2, 2], num_classes=10),
    "beit": lambda: from_timm("beit_base_patch16_224", depth=1),
    "eva02": lambda: from_timm("eva02_tiny_patch14_224", depth=1, embed_dim=16),
    "swinv2": lambda: from_timm("swinv2_tiny_window8_256", depths=(1,), num_heads=(2,)),
    "multihead": lambda: VisionTransformer(8, 4, 1, 2, 8, 8, num_classes=10),
    "convolutions": normed,
}


@pytest.mark.parametrize("name", ATTENDING)
def test_every_adapter_acts_as_a_change_to_its_weight(name):
    plain = ATTENDING[name]().eval()
    for weight in plain.parameters():  # Some layers start at zero.
        nn.init.normal_(weight, std=0.5)
    adapted = models.to_module(plain, *models.functional(plain)[:2])
    add_lora(adapted, 2, "weights", 0)
    torch.testing.assert_close(adapted.eval()(X), plain(X))
    adapters = {n: p for n, p in adapted.named_parameters() if "lora_" in n}
    wanted = {"multihead": "in_proj_weight", "convolutions": "0."}.get(name, "qkv")
    assert any(wanted in each for each in adapters)
    for weight in adapters.values():
        nn.init.normal_(weight, std=0.5)
    params, buffers, apply = models.check_model(adapted, X, train=True).model
    grads = torch.func.grad(lambda p: apply(p, buffers, X, key=None)[0].square().sum())(params)
    assert all(grads[each].any() for each in adapters)
    plain.load_state_dict(merged(adapted.state_dict()))
    with torch.no_grad():
        torch.testing.assert_close(apply(params, buffers, X)[0], plain(X), rtol=1e-4, atol=1e-4)


def test_an_earlier_run_with_adapters_opens_and_resumes_as_it_was_made(tmp_path, caplog):
    """Its BEiT reads `qkv.weight`, so one adapter never acted. Its file of weights is gone."""
    run = shutil.copytree(FIXTURES / "v3" / "lora", tmp_path / "run")
    known = load_file(run / "logits.safetensors")
    saved = runs.load_checkpoint(run / "last.safetensors")
    for model in (None, models.create_model(saved.spec)):
        torch.testing.assert_close(
            saved.module(ema=False, model=model)(known["x"]), known["logits"]
        )
    resumed = fnrobust.train(out=run, resume=True, epochs=2, quiet=True).module("last", ema=False)
    torch.testing.assert_close(resumed(known["x"]), known["resumed"], rtol=0, atol=1e-3)
    assert "qkv.lora_B" in caplog.text


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.aux, self.bright = (nn.Linear(192, 5) for _ in range(3))
        self.gain = nn.Parameter(torch.zeros(()))  # So that the body's gradient starts at zero.

    def forward(self, x):
        logits = self.gain * self.body(x.flatten(1))
        return logits + self.bright(x.flatten(1)) if x.max() == 1 else logits


def test_weights_with_no_gradient_are_named_once(caplog):
    batch = tiny.batch(count=16)
    batch.x[-1] = 1
    trainer, state = tiny.start(CLEAN, Branching())
    trainer.check(state, batch)
    trainer.step(state, batch)
    (message,) = caplog.messages
    assert "2 trainable tensors: aux.weight, aux.bias." in message


def test_a_model_that_could_learn_nothing_is_refused():
    models.freeze(network := Branching(), ["!aux"])
    trainer, state = tiny.start(CLEAN, network)
    with pytest.raises(InputError, match=r"nothing would be learnt.*aux\.weight"):
        trainer.step(state, tiny.batch())


@pytest.fixture
def published(tmp_path):
    """A classifier with batch norm, whose labels are in another order than the data's classes."""
    hf = pytest.importorskip("transformers")
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    settings = hf.ResNetConfig(**sizes, id2label={0: "2", 1: "0", 2: "1"})
    hf.ResNetForImageClassification(settings).save_pretrained(tmp_path / "net")
    processor = {"image_processor_type": "ViTImageProcessor", "size": 12}
    (tmp_path / "net" / "preprocessor_config.json").write_text(json.dumps(processor))
    return tmp_path / "net"


def test_a_run_is_whole_without_its_published_model(published, toy, tmp_path, monkeypatch):
    settings = {"model.lora": 2, "output.snapshot_every": 1}
    how = {"model": str(published), "epochs": 2}
    whole = Path(fitted(toy, tmp_path / "whole", settings, **how))
    with toys.interrupted_at(monkeypatch, 3), pytest.raises(runs.Interrupted):
        fitted(toy, tmp_path / "parted", settings, **how)
    expected = runs.load_checkpoint(whole / "last.safetensors").module(ema=False)(X)
    alone = shutil.copy(whole / "last.safetensors", tmp_path)
    assert torch.equal(runs.load_checkpoint(alone).module(ema=False)(X), expected)
    for name in ("state", "last", "best"):
        assert not [n for n in load_file(whole / f"{name}.safetensors") if "base_layer" in n]

    shutil.rmtree(published)
    whole = whole.rename(tmp_path / "moved")
    for name in ("last", "checkpoints/epoch-0002"):
        saved = runs.load_checkpoint(whole / f"{name}.safetensors")
        assert torch.equal(saved.module(ema=False)(X), expected)
    toys.assert_same_run(
        whole, Path(fitted(toy, tmp_path / "parted", settings, resume=True, **how))
    )
    further = {"model.weights": str(whole / "last.safetensors"), "data.source": str(toy)}
    start = config.build(config.load(None, {**SHORT, **further})).module.eval()
    torch.testing.assert_close(start(X), saved.module()(X))
    assert models.read_weights(whole / "last.safetensors")
    with pytest.raises(InputError, match=r"Put frozen\.safetensors back"):
        runs.load_checkpoint(alone)


def test_stored_frozen_tensors_keep_their_meaning():
    """The fixture is a checkpoint of version 3, whose published model is gone."""
    pytest.importorskip("transformers")
    known = load_file(FIXTURES / "v4" / "frozen" / "logits.safetensors")
    saved = runs.load_checkpoint(FIXTURES / "v4" / "frozen" / "last.safetensors")
    torch.testing.assert_close(saved.module(ema=False)(known["x"]), known["logits"])


@pytest.mark.slow
def test_a_run_at_a_url_is_whole_and_a_damaged_one_is_mended(published, toy, tmp_path):
    import fsspec

    url, settings = f"memory://{tmp_path.name}/run", {"model.freeze": "features"}
    store = fsspec.filesystem("memory")
    run = fitted(toy, url, settings, model=str(published), attack="none")
    content = store.cat_file(f"{url}/frozen.safetensors")
    store.pipe_file(f"{url}/frozen.safetensors", content[:-1] + bytes([content[-1] ^ 1]))
    fnrobust.train(out=url, resume=True, epochs=2, quiet=True)
    assert store.cat_file(f"{url}/frozen.safetensors") == content
    expected = run.module()(X)
    shutil.rmtree(published)
    assert torch.equal(run.module()(X), expected)
    store.rm(url, recursive=True)


def test_a_recipe_resumes_without_the_weights_that_it_began_from(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = models.create_model(models.ModelSpec("wrn_10_1", 3, mean=(0.3,), std=(0.2,)))
    save_file(network.state_dict(), "start.safetensors")
    Path("own.toml").write_text('[model]\nweights = "start.safetensors"\n')
    how = {"recipe": "own.toml", "attack": "none"}
    settings = {"model.freeze": "features", "execution.tuned": False}
    fitted(toy, "run", settings, **how)
    Path("start.safetensors").unlink()
    assert len(fitted(toy, "run", settings, resume=True, epochs=2, **how).history) == 2
