"""The one-step methods, alone and in runs."""

import oddities
import pytest
import tiny
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from one_step import EPS, METHODS, by_torch, found, method
from remembering import SIZES, batches, net
from tiny import assert_close, start
from toys import assert_same_run, interrupted_at

from fnrobust import InputError, attacks, config, data, optim, random, runs, training, tree
from fnrobust.parallel import World
from fnrobust.training.objectives._nuclear_norm import nuclear_norm_terms

STATEFUL = ["fgsm-pgi", "nuat", "free"]


def trained(name, module, device="cpu", donate=False, **execution):
    options = {"sizes": SIZES, "donate": donate}
    trainer, state = start(method(name), module, {"eps": EPS}, device, options, **execution)
    for batch in batches():
        state, _ = trainer.step(state, tree.map(lambda t: t.to(device), batch))
    return state


@pytest.mark.parametrize("name", METHODS)
def test_three_steps_match_plain_pytorch(name):
    assert_close(found(trained(name, net())), by_torch(name))


def test_fgsm_pgi_under_crops_and_flips_is_the_authors_loop():
    crop_and_flip, seen = data.batch_augment(data.Augment(pad=2, flip=0.5), 5), []

    def augment(batch, key):
        seen.append(crop_and_flip(batch, key).x)
        return batch._replace(x=seen[-1])

    parts = method("fgsm-pgi", augment=augment)
    trainer, state = start(parts, net(), {"eps": EPS}, options={"sizes": SIZES})
    for batch in batches():
        state, _ = trainer.step(state, batch)
    assert_close(found(state), by_torch("fgsm-pgi", augmented=seen))


@pytest.mark.parametrize("name", ["n-fgsm", "free"])
def test_accumulation_changes_nothing_where_examples_are_independent(name):
    assert_close(found(trained(name, net(), accumulate=2)), by_torch(name))


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("name", METHODS)
def test_a_stack_of_two_radii_matches_plain_pytorch(name):
    members, options = [(0, EPS), (1, EPS / 2)], {"sizes": SIZES}
    each = [start(method(name), net(seed), {"eps": e}, options=options)[1] for seed, e in members]
    options |= {"stacked": True, "donate": True}
    trainer, states = start(method(name), net(), {"eps": EPS}, options=options)[0], tree.stack(each)
    for batch in batches():
        states, _ = trainer.step(states, tree.stack([batch, batch]))
    assert_close(found(states), tree.stack([by_torch(name, *member) for member in members]))


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_step_is_traced_as_one_graph(name):
    trainer, state = start(method(name), net(), {"eps": EPS}, options={"sizes": SIZES})
    step = torch.compile(trainer.step, fullgraph=True, backend="eager")
    for batch in batches():
        state, _ = step(state, batch)
    assert_close(found(state), by_torch(name))


@pytest.mark.cuda
@pytest.mark.parametrize("name", METHODS)
def test_a_step_is_captured_as_a_cuda_graph(name):
    state = trained(name, net(), "cuda", donate=True, cuda_graph=True)
    assert_close(state.params, by_torch(name)[0], 5e-3)


@given(st.integers(1, 20), st.integers(1, 12), st.integers(0, 12), st.integers(-12, 12))
def test_the_nuclear_norm_is_the_sum_of_singular_values(rows, columns, rank, power):
    a, b = random.split(random.key(rows * columns))
    matrix = random.normal(a, (rows, rank)).double() @ random.normal(b, (rank, columns)).double()
    matrix = matrix * 10.0**power
    shares, _, grad = tree.value_and_grad(lambda m: (nuclear_norm_terms(m, World()), None), matrix)
    u, values, v = torch.linalg.svd(matrix, full_matrices=False)
    assert float(shares.sum()) == pytest.approx(float(values.sum()), rel=1e-6, abs=0)
    assert_close(grad, u[:, :rank] @ v[:rank])


@pytest.mark.parametrize("eps", [0.0, 0.5])
@pytest.mark.parametrize("norm", [attacks.l2, attacks.l1])
@pytest.mark.parametrize("factory", [training.fgsm_pgi, training.nuat, training.free])
def test_other_threat_models_are_kept_to(factory, norm, eps):
    sizes = []

    def hook(grads, state, batch, metrics):
        sizes.append(float(norm(eps).size(batch.x_adv - batch.x).max()))
        return grads

    parts = training.Method(factory(norm(eps)), optim.sgd(0.1), gradient_hook=hook)
    trainer, state = start(parts, options={"sizes": SIZES})
    for batch in batches():
        state, _ = trainer.step(state, batch)
    assert 0.9 * eps <= sizes[-1] <= max(sizes) <= eps * 1.001 and tree.all_finite(state)


def test_free_training_refuses_a_model_that_gives_no_gradient():
    with pytest.raises(InputError, match="would learn nothing"):
        trained("free", oddities.Detached())


def test_each_batch_is_replayed_with_the_same_augmentation_and_schedules_count_replays(
    toy, tmp_path
):
    seen = []

    def hook(grads, state, batch, metrics):
        seen.append((batch.position.tolist(), batch.x.flatten().tolist()))
        return grads

    given_ = {"data.source": str(toy), "train.epochs": 1, "train.batch_size": 32, "augment.pad": 2}
    given_ |= {"attack.name": "fgsm", "objective.name": "free", "objective.options.replays": 3}
    built = config.build(config.load(None, {**given_, "execution.device": "cpu"}))
    parts = {k: getattr(built, k) for k in ("module", "loader", "epochs", "settings")}
    hooked = lambda **settings: built.method(**settings)._replace(gradient_hook=hook)  # noqa: E731
    run = runs.fit(runs.Experiment(method=hooked, **parts), tmp_path, world=World(), progress=False)
    assert seen == [each for each in seen[::3] for _ in range(3)] and run.history[0]["step"] == 9
    assert len({position for positions, _ in seen for position in positions}) == 96
    assert 0 < run.history[0]["lr"] < built.settings["lr"](6)


@pytest.mark.parametrize("name", STATEFUL)
def test_a_run_resumes_bit_for_bit(name, train, monkeypatch):
    flags = "--attack=fgsm", f"--set=objective.name={name}", "--set=augment.pad=1"
    flags += ("--set=validation.steps=1", "--set=train.batch_size=32")
    whole = train(*flags, out="whole")
    with interrupted_at(monkeypatch, 5):
        assert train(*flags).status == 130
    resumed = train(*flags, "--resume")
    assert "Resuming" in resumed.out
    assert_same_run(resumed.path, whole.path)
    if name == "nuat":
        assert [row["progress"] for row in toys.rows(whole.path)] == [2 / 6, 5 / 6]


def test_a_sweep_stacks_each_members_own_perturbations(cli, train, toy, tmp_path):
    settings = {"attack__name": "fgsm", "objective__name": "fgsm-pgi", "validation__every": 0}
    settings |= {"optimizer__name": "muon", "train__batch_size": 32}
    result = cli("sweep", "--grid=seed=0,1", *toys.flags(toy, tmp_path / "sweep", **settings))
    assert "Training together" in result.out
    alone, member = train("--seed=1", **settings).path, tmp_path / "sweep" / "seed=1"
    assert toys.rows(member)[1]["train_loss"] == pytest.approx(
        toys.rows(alone)[1]["train_loss"], rel=0.01
    )
    ours, theirs = (toys.load_file(run / "state.safetensors") for run in (member, alone))
    name = "objective/memory/delta"
    assert (
        ours[name].abs().max() == 1
        and ((ours[name] - theirs[name]).abs() < 0.01).float().mean() > 0.99
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective.name": "nuat", "attack.name": "pgd"}, "needs --attack fgsm"),
        ({"objective.name": "nuat", "attack.noise": 2}, "attack.noise would have no effect"),
        ({"objective.name": "free", "attack.training_mode": True}, "would have no effect"),
        ({"objective.name": "free", "objective.options.replays": 0}, "replays must be at least 1"),
        ({"objective.name": "free", "objective.options.replays": 1.5}, "must be a whole number"),
        ({"objective.name": "nuat", "objective.options.progress": 1}, "Choose from: weight"),
        ({"validation.attack": "n-fgsm"}, "Unknown validation.attack"),
    ],
)
def test_bad_settings_are_refused(toy, settings, message):
    with pytest.raises(InputError, match=message):
        config.build(config.load(None, {"data.source": str(toy), "attack.name": "fgsm"} | settings))


def test_a_memory_that_does_not_fit_is_refused(train, monkeypatch):
    room = 3 * 96 * (4 * 192 + 4) - 1
    monkeypatch.setattr("fnrobust.runs._setup.available_bytes", lambda *_: room)
    result = train("--attack=fgsm", objective__name="fgsm-pgi")
    assert result.status == 2 and "would keep" in result.err and not result.path.exists()


def test_an_attack_in_place_of_the_threat_model_and_images_of_another_size_are_refused():
    with pytest.raises(TypeError, match="give it a threat model"):
        training.nuat(attacks.fgsm(attacks.linf(EPS)))
    options = {"sizes": SIZES._replace(shape=(3, 16, 16))}
    trainer, state = start(method("fgsm-pgi"), net(), {"eps": EPS}, options=options)
    with pytest.raises(InputError, match="resolution ramp"):
        trainer.step(state, tiny.batch().at(torch.arange(8)))
