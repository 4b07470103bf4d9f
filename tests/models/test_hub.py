"""Models of the transformers library, and LoRA. The quick tests use tiny random ones in folders."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import toys
from matplotlib import cbook
from PIL import Image
from safetensors.torch import load_file

import fnrobust
from fnrobust import InputError, data, models, runs
from fnrobust.opening import find_model, open_model

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
VIT = {**TINY, "image_size": 8, "intermediate_size": 16, "initializer_range": 0.3}
STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
CROPPED = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 10},
    "crop_size": {"height": 8, "width": 8},
}
SHORT = {"validation__steps": 1, "data__limit": 32, "optimizer__lr": 0.01}
X = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def hf():
    return pytest.importorskip("transformers")


def stored(folder, kind, config, processor=CROPPED):
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({**STATISTICS, **processor}))
    return folder


def edited(folder, file="config.json", **changes):
    (folder / file).write_text(json.dumps({**json.loads((folder / file).read_text()), **changes}))
    return folder


@pytest.fixture
def encoder(hf, tmp_path):
    config = hf.Dinov2Config(**TINY, image_size=20, initializer_range=0.3)
    return stored(tmp_path / "encoder", hf.Dinov2Model, config)


@pytest.fixture
def classifier(hf, tmp_path):
    config = hf.ViTConfig(**VIT, id2label={0: "Cat, true cat", 1: "ant", 2: "bee"})
    return stored(tmp_path / "classifier", hf.ViTForImageClassification, config)


def photo():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return Image.open(file).convert("RGB")


def both_logits(hf, name, images):
    """Through our preprocessing and model, and through the library's own."""
    ours = open_model(find_model(f"hf:{name}"), data.Preprocess())
    x = torch.from_numpy(np.stack([ours.preprocess(each) for each in images])).permute(0, 3, 1, 2)
    inputs = hf.AutoImageProcessor.from_pretrained(name, use_fast=False)(
        images, return_tensors="pt"
    )
    theirs = hf.AutoModelForImageClassification.from_pretrained(name, use_kernels=False)
    with torch.no_grad():
        return ours.module(x / 255), theirs(**inputs).logits


@pytest.mark.parametrize(
    "processor",
    [
        CROPPED,
        {"feature_extractor_type": "ViTFeatureExtractor", "size": 8},
        {"image_processor_type": "ConvNextImageProcessor", "size": 8, "crop_pct": 0.7},
    ],
)
def test_a_classifier_gives_the_logits_of_its_own_processor_and_model(hf, classifier, processor):
    (classifier / "preprocessor_config.json").write_text(json.dumps({**STATISTICS, **processor}))
    images = [photo().crop((0, 0, width, 200)) for width in (150, 200, 220, 240, 260, 300)]
    torch.testing.assert_close(*both_logits(hf, classifier, images), rtol=0, atol=1e-4)


def test_a_classifiers_labels_are_matched_to_folders_by_name(classifier, train, tmp_path):
    folder = toys.write_folders(tmp_path / "photos", 48, side=8)
    report = fnrobust.evaluate(classifier, folder, suite="clean", json=tmp_path / "r.json")
    labels = json.loads((tmp_path / "r.json").read_text())["examples"]["labels"]
    assert report.n == 48 and labels == [1] * 16 + [2] * 16 + [0] * 16
    settings = {"data__source": folder, "model__freeze": "features", "train__epochs": 1}
    result = train("--model", classifier, **SHORT, **settings)
    assert "Trainable: 51 parameters" in result.out
    assert toys.rows(result.path)[0]["train_unmoved"] < 0.1  # The attack passes the encoder.
    assert runs.load_checkpoint(result.path / "last.safetensors").classes == ("cat", "ant", "bee")


def test_lora_trains_and_resumes_with_no_copy_of_the_encoder(encoder, train, monkeypatch):
    settings = {**SHORT, "model__name": f"hf:{encoder}", "model__lora": 2}
    whole = train(**settings)
    assert f"Trainable: {4 * 2 * 2 * 16 + 17 * 3} parameters" in whole.out
    with toys.interrupted_at(monkeypatch, 3):
        train(**settings, out="parted")
    toys.assert_same_run(whole.path, train("--resume", **settings, out="parted").path)
    for name in ("state", "last"):
        assert not [n for n in load_file(whole.path / f"{name}.safetensors") if "base_layer" in n]

    saved = runs.load_checkpoint(whole.path / "best.safetensors")
    adapted = saved.module(model=models.create_model(saved.spec))
    assert any(t.any() for name, t in adapted.state_dict().items() if "lora_B" in name)
    plain = models.create_model(replace(saved.spec, lora=0))
    models.load_weights(plain, whole.path / "best.safetensors")
    torch.testing.assert_close(plain.eval()(X), adapted(X))


@pytest.mark.slow
def test_an_export_is_merged_and_takes_other_sizes(hf, encoder, train):
    run = train("--model", encoder, **SHORT, model__lora=2).path
    saved = runs.load_checkpoint(run / "best.safetensors")
    adapted = saved.module(model=models.create_model(saved.spec))
    files = fnrobust.export(run)
    program, wide = torch.export.load(files.program).module(), X.repeat(1, 1, 2, 3)
    assert files.any_size and not [n for n in torch.load(files.weights) if "lora" in n]
    torch.testing.assert_close((program(X), program(wide)), (adapted(X), adapted(wide)))
    inputs = hf.AutoImageProcessor.from_pretrained(files.transformers)(photo(), return_tensors="pt")
    embedding = hf.AutoModel.from_pretrained(files.transformers, use_kernels=False)(**inputs)
    torch.testing.assert_close(
        embedding.pooler_output, adapted.model.embed(inputs["pixel_values"]), rtol=0, atol=1e-5
    )


@pytest.mark.slow
def test_a_size_that_is_special_to_a_model_does_not_fix_its_export(hf, classifier, tmp_path):
    """A ViT's positions need no resampling there, and a ResNet's last feature map has one pixel."""
    vit = models.create_model(models.ModelSpec(str(classifier), 3, size=8), pretrained=True)
    resnet = models.create_model(models.ModelSpec("resnet10t"))
    for name, module in (("vit", vit.eval()), ("resnet", resnet.eval())):
        files = fnrobust.export(module, tmp_path / name, size=8)
        program, x = torch.export.load(files.program).module(), X.repeat(1, 1, 9, 5)
        torch.testing.assert_close((program(X), program(x)), (module(X), module(x)))
    labels = ["c", "b", "a"]
    folder = fnrobust.export(classifier, tmp_path / "named", classes=labels).transformers
    assert list(hf.AutoConfig.from_pretrained(folder).id2label.values()) == labels
    torch.testing.assert_close(*both_logits(hf, folder, [photo()]), rtol=0, atol=1e-4)


def test_a_source_that_has_moved_or_changed_is_named(hf, encoder, cli, train, tmp_path):
    settings = {**SHORT, "train__epochs": 1, "model__name": encoder, "attack__name": "none"}
    probe, tuned = train(**settings, model__freeze="features"), train(**settings, out="tuned")
    moved = encoder.rename(tmp_path / "moved")
    (probe.path / "frozen.safetensors").unlink()  # As in a run of version 0.1.0.
    assert cli("evaluate", tuned.path, "--suite=clean").status == 0  # It holds all that it needs.
    saved = runs.load_checkpoint(tuned.path / "last.safetensors")
    earlier = replace(saved.spec, config={**saved.spec.config, "transformers_version": "4.0"})
    renamed = {name.replace("layernorm", "norm"): t for name, t in saved.weights.items()}
    with pytest.raises(InputError, match=r"saved with transformers 4\.0"):
        replace(saved, spec=earlier, weights=renamed).module(ema=False)
    result = cli("evaluate", probe.path, "--suite=clean")
    assert result.status == 2 and f"There is no folder at {encoder}" in result.err
    assert cli("evaluate", probe.path, "--suite=clean", "--model", moved).status == 0
    other = hf.AutoModel.from_pretrained(moved, use_kernels=False).requires_grad_(False)
    other.embeddings.cls_token[0, 0, 0] += 1e-3
    other.save_pretrained(shutil.copytree(moved, encoder))
    for result in (cli("export", probe.path), train("--resume", **settings)):
        assert result.status == 2 and "has changed since the run" in result.err
        assert "cls_token" in result.err


def test_the_frozen_encoder_is_in_memory_once(encoder, toy, tmp_path):
    settings = {"model.name": encoder, "model.lora": 1, "data.source": toy, "train.epochs": 1}
    settings.update({"validation.every": 0, "execution.device": "cpu"})
    experiment = fnrobust.config.build(fnrobust.config.load(None, settings))
    state = runs.fit(experiment, tmp_path / "run", progress=False).state
    frozen = {n: p for n, p in experiment.module.named_parameters() if not p.requires_grad}
    matrices = [name for name, p in frozen.items() if p.ndim == 2]  # Kernels change their layout.
    assert len(matrices) > 5
    for name in matrices:
        assert len({each[name].data_ptr() for each in (frozen, state.buffers, state.ema[1])}) == 1


def test_clip_gives_its_projected_embedding_and_takes_small_grey_images(hf, tmp_path):
    text = {k: v for k, v in VIT.items() if k not in ("patch_size", "image_size")}
    text.update(vocab_size=8, bos_token_id=0, eos_token_id=1)
    config = hf.CLIPConfig(text_config=text, vision_config=VIT, projection_dim=5)
    folder = stored(tmp_path, hf.CLIPModel, config)
    network = models.create_model(models.ModelSpec(str(folder), size=8), pretrained=True).eval()
    whole = hf.CLIPModel.from_pretrained(folder, use_kernels=False)
    expected = whole.visual_projection(whole.vision_model(X).pooler_output)
    torch.testing.assert_close(network.embed(X), expected)
    spec = models.ModelSpec(str(folder), channels=1, size=3, options={"resize": 8})
    assert models.create_model(spec)(X[:, :1, :3, :3]).shape == (3, 10)


def test_nothing_in_a_folder_or_a_checkpoint_makes_code_run(classifier, tmp_path):
    (classifier / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    hostile = {
        "auto_map": {"AutoConfig": "own.A", "AutoModelForImageClassification": "own.B"},
        "attn_implementation": str(classifier),
        "_attn_implementation_internal": str(classifier),
    }
    edited(classifier, "preprocessor_config.json", auto_map={"AutoImageProcessor": "own.C"})
    spec = models.ModelSpec(f"hf:{edited(classifier, **hostile)}", size=8)
    assert models.model_defaults(spec.name).size == (8, 8)
    kept = replace(spec, config=json.loads((classifier / "config.json").read_text()))
    for module in (models.create_model(spec, pretrained=True), models.create_model(kept)):
        assert module.net.config._attn_implementation in ("sdpa", "eager")
    with pytest.raises(InputError, match="Unknown option"):
        models.create_model(replace(spec, options={"_attn_implementation": str(classifier)}))
    edited(classifier, model_type="own")
    with pytest.raises(InputError, match="is never run"):
        models.model_defaults(spec.name)
    assert not (tmp_path / "ran").exists()


def test_mistakes_are_named(encoder, classifier, cli, train, toy, monkeypatch):
    assert "write hf:facebook/dinov2-small" in train("--model=facebook/dinov2-small").err
    assert "write hf:facebook/dinov2-small" in cli("evaluate", "facebook/dinov2-small").err
    assert "already trained" in train("--model=test_vit", model__lora=2).err
    assert "Choose one" in train("--model", encoder, model__lora=2, model__freeze="features").err
    assert "has no classifier" in cli("evaluate", "--model", encoder, "--data", toy).err
    assert "do not fit its" in train("--model", edited(encoder, num_hidden_layers=2)).err
    assert "no plain image" in train("--model", edited(encoder, model_type="bert")).err
    edited(classifier, "preprocessor_config.json", rescale_factor=0.01)
    assert "does more than resize" in train("--model", classifier).err
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "fnrobust[transformers]" in train("--model", classifier).err


@pytest.mark.slow
def test_a_published_classifier_gives_its_own_logits_on_a_photo(hf):
    ours, theirs = both_logits(hf, "microsoft/resnet-50", [photo(), photo().crop((0, 0, 512, 505))])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


_WITHOUT_US = """
import sys, torch
sys.modules.update(fnrobust=None, transformers=None, timm=None)
x, logits = torch.load(sys.argv[2])
torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(x), logits, rtol=0, atol=1e-4)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hf:facebook/dinov2-small", "resnet18.a1_in1k"])
def test_a_published_model_with_lora_has_a_small_run_and_a_whole_export(hf, name, train, tmp_path):
    settings = {**SHORT, "train__epochs": 1, "model__lora": 8, "data__val_size": 3}
    settings.update(data__size=28, data__limit=16, execution__tuned=False)
    result = train("--model", name, "--pretrained", **settings)
    sizes = {path.name: path.stat().st_size for path in result.path.iterdir()}
    assert sizes.pop("frozen.safetensors") > 40e6 and sum(sizes.values()) < 20e6
    saved = runs.load_checkpoint(result.path / "best.safetensors")
    assert len(saved.spec.source.partition("@")[2]) == 40
    x = torch.rand(3, 3, 28, 28)
    torch.save((x, saved.module(model=models.create_model(saved.spec))(x).detach()), tmp_path / "x")
    toys.run(
        sys.executable, "-c", _WITHOUT_US, fnrobust.export(result.path).program, tmp_path / "x"
    )
