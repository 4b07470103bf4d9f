"""Muon, against torch's and against what its iteration does to singular values."""

import oddities
import pytest
import timm
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from fnrobust import InputError, models, optim, tree

SHAPES = {"wide": (8, 40), "twin": (8, 40), "tall": (30, 6), "square": (9, 9), "conv": (6, 4, 3, 3)}


def drawn(seed, device="cpu"):
    generator, shapes = (
        torch.Generator().manual_seed(seed),
        {"head": (3, 9), "bias": (3,), **SHAPES},
    )
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights["conv"] = weights["conv"].contiguous(memory_format=torch.channels_last)
    return {name: t.to(device) for name, t in weights.items()}


def build(lr, decay, **options):
    mask = {name: name not in ("bias", "twin") for name in drawn(0)}
    return optim.muon(lr, hidden=SHAPES, weight_decay=decay, mask=mask, **options)


def step(transform, params, state, grads):
    updates, state = transform.update(grads, state, params)
    return tree.add(params, updates), state


@pytest.mark.parametrize("scaling", ["match_rms_adamw", "original"])
def test_matrices_follow_torchs_muon_and_the_rest_its_adamw(scaling):
    params, ours = drawn(0), build(0.02, 0.3, scaling=scaling, adamw_factor=0.5)
    theirs = {
        k: nn.Parameter((t.flatten(1) if t.ndim > 2 else t).clone()) for k, t in params.items()
    }

    def groups(names):
        return [
            {"params": [theirs[k]], "weight_decay": 0.3 * (k not in ("bias", "twin"))}
            for k in names
        ]

    references = [
        torch.optim.Muon(groups(SHAPES), 0.02, adjust_lr_fn=scaling),
        torch.optim.AdamW(groups(["head", "bias"]), 0.01),
    ]
    state = ours.init(params)
    for t in range(1, 6):
        before = {k: p.detach().clone() for k, p in theirs.items()}
        updates, state = ours.update(drawn(t), state, params)
        params = tree.add(params, updates)
        for name, p in theirs.items():
            p.grad = drawn(t)[name].reshape(p.shape)
        for reference in references:
            reference.step()
        for name, p in theirs.items():
            wanted = p.detach() - before[name]
            gap = (updates[name].reshape(p.shape) - wanted).norm() / wanted.norm()
            assert gap < (0.05 if name in SHAPES else 1e-4), name  # Torch's is in bfloat16.


@given(st.integers(1, 24), st.integers(1, 60), st.integers(1, 7), st.sampled_from([0, 2, 8]))
def test_each_singular_value_follows_the_polynomial(rows, columns, iterations, decades):
    generator = torch.Generator().manual_seed(rows * columns)
    noise = torch.randn(rows, columns, generator=generator, dtype=torch.float64)
    u, values, v = torch.linalg.svd(noise, full_matrices=False)
    values = values * torch.logspace(0, -decades, len(values))
    grads, values = {"w": u * values @ v}, values / values.norm()
    for _ in range(iterations):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    wanted = -(max(1, rows / columns) ** 0.5) * u * values @ v
    options = {"hidden": ["w"], "iterations": iterations, "scaling": "original", "weight_decay": 0}
    for dtype, tolerance in ((torch.float64, 1e-7), (torch.float32, 0.02)):
        muon, given = optim.muon(1.0, **options), {"w": grads["w"].to(dtype)}
        found = muon.update(given, muon.init(given), given)[0]["w"]
        assert (found - wanted).norm() < tolerance * wanted.norm()


def test_it_is_pure_keeps_layouts_and_leaves_a_weight_with_no_gradient():
    params, grads, muon = drawn(0), {**drawn(1), "twin": torch.zeros(8, 40)}, build(0.1, 0.1)
    state = muon.update(grads, muon.init(params), params)[1]
    before = tree.map(torch.clone, (params, grads, state))
    updates, new = muon.update(grads, state, params)
    assert_close(tree.leaves((params, grads, state)), tree.leaves(before), rtol=0, atol=0)
    assert not updates["twin"].any()
    for leaves in (updates, new.momentum):
        assert all(t.stride() == params[name].stride() for name, t in leaves.items())


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_stacks_and_compiles_once_for_all_settings(backend):
    mask = dict.fromkeys(["conv", "tall", "bias"], True)

    def run(params, state, grads, lr, decay):
        muon = optim.muon(lr, hidden=["conv", "tall"], iterations=2, weight_decay=decay, mask=mask)
        return step(muon, params, state, grads)

    def member(seed, *settings):
        params, grads = ({k: drawn(each)[k] for k in mask} for each in (seed, seed + 5))
        state = optim.muon(0.1, hidden=["conv", "tall"]).init(params)
        return params, state, grads, *torch.tensor(settings)

    members = [member(0, 0.1, 0.0), member(1, 0.02, 0.3)]
    alone = [run(*each) for each in members]
    assert_close(tree.leaves(tree.vmap(run)(*tree.stack(members))), tree.leaves(tree.stack(alone)))
    compiled = torch.compile(run, fullgraph=True, backend=backend)
    for stance, given_, wanted in zip(
        ("default", "fail_on_recompile"), members, alone, strict=True
    ):
        with torch.compiler.set_stance(stance):
            assert_close(tree.leaves(compiled(*given_)), tree.leaves(wanted))


@pytest.mark.cuda
def test_a_captured_update_follows_its_rate():
    params, grads, lr = drawn(0, "cuda"), drawn(1, "cuda"), torch.tensor(0.1, device="cuda")
    state = build(lr, 0.1).init(params)
    step(build(lr, 0.1), params, state, grads)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(build(lr, 0.1), params, state, grads)[0]
    lr.fill_(0.3)
    graph.replay()
    wanted = step(build(0.3, 0.1), drawn(0), build(0.3, 0.1).init(drawn(0)), drawn(1))[0]
    assert_close(found, wanted, check_device=False, rtol=0, atol=1e-3)


class Shuffled(nn.Module):
    """Its layers are defined in another order than they are used in."""

    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(6, 1), nn.Linear(6, 6)
        self.middle = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3))
        self.norm, self.table = nn.LayerNorm((6, 4, 4)), nn.Embedding(2, 6)
        self.depthwise, self.first = nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.Conv2d(3, 4, 3)
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, x):
        x = self.norm(self.middle(self.depthwise(self.first(x.to(self.head.weight.dtype)))))
        x = x.flatten(2).mT + self.table(torch.tensor(1))
        return self.head(self.attention(x, x, x)[0].mean(1))


def test_hidden_weights_are_found_by_their_use():
    module = Shuffled()
    attention = ["attention.in_proj_weight", "attention.out_proj.weight"]
    wanted = ["middle.parametrizations.weight.original1", *attention]
    assert models.hidden_weights(module, (3, 8, 8)) == wanted
    module.first.requires_grad_(False), module.attention.requires_grad_(False)
    assert models.hidden_weights(module, (3, 8, 8)) == wanted[:1]


def test_a_transformer_with_two_heads_has_only_its_blocks_hidden():
    options = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 1}
    deit = timm.models.deit.VisionTransformerDistilled(**options)
    layers = ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]
    assert models.hidden_weights(deit, (3, 8, 8)) == [f"blocks.0.{k}.weight" for k in layers]


@pytest.mark.parametrize("kind", ["Checkpointed", "Locked", "Dictionary", "scripted", "Plain"])
def test_odd_models_have_the_hidden_weights_of_their_order(kind):
    module = getattr(oddities, kind)()
    by_order = optim.muon(0.1).init(dict(module.named_parameters())).momentum
    assert models.hidden_weights(module, (3, 8, 8)) == list(by_order) != []


def test_a_run_trains_with_it(train):
    result = train(objective__smoothing=0, optimizer__options__iterations=3, train__epochs=3)
    state = load_file(result.path / "state.safetensors")
    assert {k for k in state if k.startswith("optimizer/momentum")} == {
        f"optimizer/momentum/{name}.weight" for name in ("conv2", "hidden")
    }
    losses = [row["train_loss"] for row in toys.rows(result.path)]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"optimizer__options__iterations": 2.5}, "iterations must be a whole number"),
        ({"optimizer__options__adamw_factor": "half"}, "adamw_factor must be a number"),
        ({"optimizer__options__scaling": "orignal"}, "Did you mean 'original'"),
        ({"optimizer__nesterov": "true"}, "would have no effect"),
    ],
)
def test_bad_options_are_refused(train, setting, message):
    result = train(optimizer__name="muon", **setting)
    assert result.status == 2 and message in " ".join(result.err.split())


def test_a_name_that_is_no_matrix_is_refused():
    with pytest.raises(InputError, match="Unknown matrix or kernel 'bias'"):
        optim.muon(0.1, hidden=["bias"]).init(drawn(0))
