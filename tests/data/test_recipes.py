"""The recipes' settings, against those that their authors released."""

from pathlib import Path

import numpy as np
import pytest

from fnrobust import config, data

ADVERSARIAL_TROJANZOO = ["cifar10-trojanzoo-pgd", "cifar10-trojanzoo-fgsm", "mnist-trojanzoo-fgsm"]


@pytest.mark.parametrize("name", [name for name in config.recipes() if "convstem" in name])
def test_singh_et_al_warm_up_for_twenty_epochs(name):
    recipe = config.load(name)
    assert recipe.schedule.warmup * recipe.train.epochs == pytest.approx(20)


@pytest.mark.parametrize("name", ADVERSARIAL_TROJANZOO)
def test_trojanzoos_example_passes_the_clean_batch_and_does_not_clip(name):
    recipe = config.load(name)
    assert recipe.objective.clean_pass and recipe.optimizer.clip is None
    assert recipe.train.batch_size == (512 if "mnist" in name else 96)


@pytest.mark.parametrize("name", [name for name in config.recipes() if "imagenet" in name])
def test_the_imagenet_recipes_never_choose_the_best_on_the_test_set(name):
    assert config.load(name).data.hold_out


def test_data_of_imagenets_size_holds_out_five_images_of_each_class():
    given = np.zeros((100_000, 1, 1), np.uint8), np.arange(100_000) % 1000
    held = data.open_data(given, stratified=True).val
    assert np.bincount(held.labels).tolist() == [5] * 1000


def test_the_gelu_resnet_has_nesterov_momentum():
    assert config.load("imagenet-resnet50-gelu").optimizer.nesterov


def test_the_manual_accounts_for_every_recipe():
    docs = Path(__file__).parents[2] / "docs"
    pages = ("migrating.md", "training.md", "proofs.md")
    page = "".join((docs / name).read_text("utf-8") for name in pages)
    assert not [name for name in config.recipes() if f"`{name}`" not in page]
