"""The published recipes, against what the code of their sources does."""

import pytest
import torch

from fnrobust import config
from fnrobust.training._execution import parts_for

OURS = ("cifar10-quick", "cifar10-hour", "starter", "mnist-fast-fgsm")
OURS += ("mnist-certified", "cifar10-smoothing")


@pytest.mark.parametrize("name", [name for name in config.recipes() if "trojanzoo-" in name])
def test_trojanzoo_attacks_in_training_mode_and_adds_the_two_accuracies(name):
    recipe = config.load(name)
    assert recipe.attack.training_mode and recipe.validation.select == "accuracy+robust_accuracy"


@pytest.mark.parametrize("name", [name for name in config.recipes() if "10-trojanzoo" in name])
def test_trojanzoos_resnet_starts_kaiming_normal(name):
    assert config.load(name).model.options["kaiming_init"]


@pytest.mark.parametrize("devices", [1, 2, 8])
@pytest.mark.parametrize("name", [n for n in config.recipes() if "xcit" in n or "gelu" in n])
def test_debenedettis_batch_norm_sees_one_of_eight_cores_on_any_number_of_devices(name, devices):
    recipe = config.load(name, {"execution.compile": False, "execution.cuda_graph": False})
    share = recipe.train.batch_size // devices
    assert parts_for(recipe.execution.build(), share) * devices == 8


@pytest.mark.parametrize("name", ["cifar10-n-fgsm", "cifar10-nuat", "cifar10-trades-generated"])
def test_one_cycle_follows_torchs_after_its_warm_up(name):
    recipe = config.load(name)
    peak, epochs, warmup = recipe.optimizer.lr, recipe.train.epochs, recipe.schedule.warmup
    optimizer = torch.optim.SGD([torch.zeros(1)], peak)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, epochs, pct_start=warmup)
    ours = recipe.schedule.build(peak, epochs, steps_per_epoch=10)
    for epoch in range(epochs):
        assert ours(10 * epoch) == ours(10 * epoch + 9)
        if epoch == 0 or epoch >= warmup * epochs:
            assert ours(10 * epoch) == pytest.approx(theirs.get_last_lr()[0], abs=0.025 * peak)
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize("name", [name for name in config.recipes() if name not in OURS])
def test_a_published_recipe_says_where_it_differs(cli, name):
    assert "# Where it differs from the source:\n# - " in cli("recipes", name).out
