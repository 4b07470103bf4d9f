import dataclasses
from contextlib import suppress

import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

import fnrobust
from fnrobust import InputError, attacks, config, data
from fnrobust.config.loading.files import read_layers
from fnrobust.config.loading.keys import assignment
from fnrobust.config.loading.merge import merge
from fnrobust.config.sections.schema import OPTIONS_OF, PARTS, all_options


@pytest.fixture
def load(tmp_path):
    def from_text(content, overrides=None):
        (tmp_path / "c.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return config.load(tmp_path / "c.toml", overrides)

    return from_text


def test_a_file_overrides_a_recipe_and_flags_override_both(load):
    text = 'recipe = "cifar10-pgd"\n[train]\nepochs = 3\nseed = 4\n'
    found = load(text, {"train.seed": 5})
    assert dataclasses.astuple(found.train) == (3, 128, 5) and found.threat.eps == 8 / 255


def test_files_as_editors_save_them_give_the_same(load):
    text = '[threat]\nnorm = "l2"\neps = "1/2"\n[perturbation]\nname = "m-arwp"\n'
    typed = '[Threat]\nNorm = "L2"\neps = 0.5\n[perturbation]\nname = "mARWP"'
    assert load(text) == load(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == load(typed)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[train]\nepoch = 3", "Did you mean 'train.epochs'"),
        ("epochs = 3", "Did you mean 'train.epochs'"),
        ('[attack]\nname = "pdg"', "Did you mean 'pgd'"),
        ('[train]\nepochs = "many"', "a whole number"),
        ("[train]\nepochs = 2.5", "a whole number"),
        ("[train]\nepochs = true", "a whole number"),
        ("[optimizer]\nlr = nan", "a number"),
        ("[optimizer]\nbetas = [0.9]", "a list of 2"),
        ("[optimizer]\nname = 'adam'\nmomentum = 0.5", "only when optimizer.name is sgd or"),
        ('[attack]\nname = "pgd"\nstep_size = 0.1\nstep_ratio = 1', "not both"),
        ("[threat]\neps = 8/255", "need quotes"),
        ('recipe = "cifar10-pdg"', "Did you mean 'cifar10-pgd'"),
        ("format_version = 3", "Upgrade"),
        ("[train]".encode("utf-16"), "UTF-8"),
        pytest.param("a = " + "[" * 10**5, "nested too deeply", id="arrays"),
        pytest.param("a" + ".a" * 10**5 + " = 1", "nested too deeply", id="keys"),
        pytest.param("#" * 2**21, "past the limit", id="huge"),
    ],
)
def test_mistakes_are_named(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


@pytest.mark.parametrize("section", PARTS)
def test_a_part_has_exactly_the_options_that_it_accepts_and_agrees_on_their_types(section):
    selector = f"{section}.{PARTS[section][0].selector}"
    for part in PARTS[section]:
        name = part.names()[0].replace("NAME", "adagrad")
        assert type(getattr(config.load(None, {selector: name}), section)) is part
        for key, option in OPTIONS_OF[part].items():
            assert key == selector or option.kind == all_options()[key].kind


def test_a_part_cannot_be_renamed_into_another():
    with pytest.raises(ValueError, match="another part"):
        dataclasses.replace(config.load().optimizer, name="sgd")


def test_an_option_that_a_later_layer_makes_idle_is_dropped_with_those_that_it_turned_on(load):
    text = '[validation]\nattack = "pgd"\nstep_size = 0.1\n'
    assert "step_size" not in config.to_toml(load(text, {"validation.every": 0}))
    with pytest.raises(InputError, match="would have no effect"):
        load(text + "every = 0")


def test_squash_in_a_file_is_a_crop_mode(load):
    assert load("[data]\nsquash = true").data.crop_mode == "squash"
    assert load("[data]\nsquash = false") == config.load()


def test_a_recipe_gives_up_what_an_override_makes_idle():
    fgsm = config.load("cifar10-pgd", {"attack.name": "fgsm", "model.name": "small-cnn"})
    assert fgsm.attack.step_ratio is None and fgsm.model.options == {}
    assert (
        config.load("cifar10-trades-awp", {"attack.name": "none"}).objective.name == "adversarial"
    )
    assert config.load("cifar10-pgd", {"threat.norm": "l2"}).threat.eps == "auto"
    assert config.load("cifar10-pgd", {"attack.step_size": "1/255"}).attack.step_ratio is None


def test_a_recipe_follows_other_data_models_and_epochs(toy):
    changes = {
        "data.source": str(toy),
        "model.name": "small-cnn",
        "train.epochs": 8,
        "train.batch_size": 32,
    }
    built = config.build(config.load("cifar10-pgd", {**changes, "threat.eps": "4/255"}))
    assert (built.spec.classes, built.spec.size, built.settings["step_size"]) == (
        3,
        (8, 8),
        1 / 255,
    )
    assert [built.settings["lr"](3 * epoch) for epoch in (3, 4, 6)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )


@pytest.mark.parametrize("name", config.recipes())
def test_a_recipe_survives_printing_and_names_its_paper(cli, load, name):
    recipe, text = config.load(name), cli("recipes", name).out
    assert load(text) == recipe == load(config.to_toml(recipe))
    if name not in ("cifar10-quick", "cifar10-hour", "starter"):
        assert " et al. 20" in text.splitlines()[0]
        assert "Not reproduced" in text or "has our figures" in text


_VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.sampled_from(list(all_options())), _VALUES)
def test_any_value_is_either_refused_or_survives_a_file(key, value):
    with suppress(InputError):
        loaded = config.load(None, {key: value})
        text = config.to_toml(loaded)
        again = merge(read_layers(text.encode(), "file"))
        assert config.to_toml(again) == text


@given(st.text(max_size=20))
def test_text_given_to_set_stays_text(text):
    if not set(text) & set("\"'"):
        assert assignment(f"output.notes={text}") == ("output.notes", text.strip())


@given(st.integers(0, 10**6), st.integers(1, 10**6))
def test_fractions_parse_to_their_quotient(above, below):
    assert attacks.parse_number(f" {above} / {below}") == above / below


@pytest.mark.slow
@pytest.mark.parametrize("name", config.recipes())
def test_every_recipe_takes_real_steps_with_its_own_model(tmp_path, cli, name):
    recipe = config.load(name)
    side = 16 if "wrn" in recipe.model.name else 32  # At 32 they take a minute each.
    images, labels = toys.images(10, side=side)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    changes = {
        "train__epochs": 1,
        "train__batch_size": 4,
        "data__val_size": 2,
        "validation__every": 0,
        "execution__compile": False,
    }
    changes.update(
        {"data__second": tmp_path / "data.npz", "data__epoch_size": 8} if recipe.data.second else {}
    )
    changes.update({"model__weights": "none"} if recipe.model.weights else {})
    changes.update({"attack__steps": 1} if recipe.attack.name == "pgd" else {})
    flags = toys.flags(tmp_path / "data.npz", tmp_path / "run", **changes)
    if getattr(recipe.perturbation, "parallel", False):
        toys.run(*toys.FNROBUST, "train", name, "--devices=2", *flags)
    else:
        result = cli("train", name, *flags)
        assert result.status == 0, result.err
    (row,) = toys.rows(tmp_path / "run")
    assert row["step"] >= 2 and row["train_loss"] > 0
    for path in tmp_path.glob("run/*.safetensors"):
        path.unlink()  # Gigabytes, over all the recipes.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar10-quick", "cifar10-hour"])
def test_our_recipes_make_their_network_robust_on_other_data(tmp_path, name):
    given = {"data": "fashion-mnist-sample", "eps": 0.1, "epochs": 1, "batch_size": 64}
    run = fnrobust.train(name, **given, out=tmp_path, quiet=True)
    assert run.history[-1]["val_robust_accuracy"] > 0.55


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("cifar100-arwp", "small-cnn"),
        ("cifar100-marwp", "small-cnn"),
        ("cifar10-kfac", "small-cnn"),
        ("cifar10-trades-awp", "small-cnn"),
        # At its rate small-cnn may collapse, depending on the seed and the processor's rounding.
        ("cifar10-fast-fgsm", "quick_cnn"),
    ],
)
def test_recipes_learn_with_a_small_model(cli, tmp_path, name, model):
    source = data.open_source("fashion-mnist-sample")
    padded = np.pad(source.take(np.arange(6000)), [(0, 0), (2, 2), (2, 2), (0, 0)]).repeat(3, 3)
    np.savez(tmp_path / "data.npz", images=padded, labels=source.labels)
    given = [
        "--data",
        tmp_path / "data.npz",
        f"--model={model}",
        "--epochs=3",
        "--set=validation.every=3",
        "--out",
        tmp_path / "run",
    ]
    given += ["--set=attack.steps=3"] * (config.load(name).attack.name == "pgd")
    assert cli("train", name, *given).status == 0
    assert toys.rows(tmp_path / "run")[-1]["val_accuracy"] > 0.5
