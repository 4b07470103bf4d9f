from typing import NamedTuple

import pytest
import torch

from fnrobust import tree


class Pair(NamedTuple):
    first: object
    second: object


def example(scale=1.0):
    return {"b": Pair(torch.tensor([3.0, 0.0]) * scale, None), "a": [torch.tensor(4.0) * scale]}


def test_arithmetic():
    assert tree.norm(example()) == 5
    torch.testing.assert_close(tree.add(example(), tree.scale(example(), 2.0)), example(3.0))
    torch.testing.assert_close(tree.where(torch.tensor(False), example(), example(2.0)), example(2))
    assert list(tree.named(example())) == ["a/0", "b/first"]


@pytest.mark.parametrize(
    ("value", "finite"), [(1e37, True), (float("inf"), False), (float("nan"), False)]
)
def test_all_finite(value, finite):
    assert tree.all_finite([example(), torch.full((9,), value), torch.tensor(1)]) == finite


def squares(t):
    return t["b"].first ** 2 * t["a"][0], Pair(None, t["a"][0] + 1)


@pytest.mark.parametrize("mode", ["eager", "no_grad", "compiled", "vmap", "compiled vmap"])
def test_value_and_grad_is_the_same_in_every_mode(mode):
    def function(t):
        return tree.value_and_grad(squares, t)

    run = tree.vmap(function) if "vmap" in mode else function
    if "compiled" in mode:
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(mode != "no_grad"):
        if "vmap" in mode:
            result = tree.unstack(run(tree.stack([example(2.0), example()])))[1]
        else:
            result = run(example())
    gradient = {"b": Pair(torch.tensor([24.0, 0.0]), None), "a": [torch.tensor(9.0)]}
    expected = (torch.tensor([36.0, 0.0]), Pair(None, torch.tensor(5.0)), gradient)
    torch.testing.assert_close(result, expected)
    assert not any(leaf.requires_grad for leaf in tree.leaves(result))
