import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import oddities
import pytest
import tiny
import torch
import torch.nn.functional as F
from oddities import Plain
from tiny import assert_close
from torch import nn

from fnrobust import InputError, models, random, tree
from fnrobust.models import check_model, functional, to_module
from fnrobust.models.zoo.small_cnn import _averaging

X, Y = tiny.batch()[:2]


def name_of(kind):
    return kind.__name__


def moved(module):
    """Other weights than those that the module was made with."""
    with torch.no_grad():
        for i, p in enumerate(module.parameters()):
            p += 0.1 * random.normal(random.key(i), p.shape)
    return module


def by_torch(module, train):
    x = X.clone().requires_grad_()
    loss = F.cross_entropy(module.train(train)(x), Y)
    loss.backward()
    grads = {name: p.grad for name, p in module.named_parameters()}
    return loss.detach(), dict(module.named_buffers()), (grads, x.grad)


def by_us(apply, params, buffers, train):
    def loss(at):
        logits, new = apply(at[0], buffers, at[1], train=train, key=random.key(0))
        return F.cross_entropy(logits, Y), new

    return tree.value_and_grad(loss, (params, X))


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("kind", oddities.SAME, ids=name_of)
def test_a_model_gives_plain_torchs_logits_and_gradients_at_other_weights(kind, copy):
    module, x = kind(), X.clone()
    before = {k: t.clone() for k, t in module.state_dict().items()}, dict(vars(module))
    checked = check_model(module, x, train=True, copy=copy)
    assert (checked.classes, checked.no_gradient, checked.finite) == (5, None, True)
    assert_close(checked(x[:1]), Plain().eval()(X[:1]))
    params, buffers, _ = functional(moved(Plain()))
    for train in (False, True):
        found = by_us(checked.model.apply, params, buffers, train)
        assert_close(found, by_torch(moved(Plain()), train))
    assert_close((dict(module.state_dict()), x), (before[0], X), 0)
    assert module.training and all(p.grad is None for p in module.parameters())
    assert all(vars(module)[k] is v for k, v in before[1].items())
    assert vars(module).keys() == before[1].keys() and not getattr(module, "seen", None)


@pytest.mark.parametrize("kind", oddities.SAME[:10], ids=name_of)
def test_the_functional_form_is_right_without_the_door(kind):
    apply, (params, buffers, _) = functional(kind()).apply, functional(moved(Plain()))
    for train in (True, False):
        assert_close(by_us(apply, params, buffers, train), by_torch(moved(Plain()), train))


@pytest.mark.parametrize("kind", [oddities.Checkpointed, oddities.Reentrant], ids=name_of)
def test_a_recomputed_block_repeats_its_dropout_in_each_of_two_passes(kind):
    def gradient(module):
        params, buffers, apply = functional(module)

        def loss(params):
            a, new = apply(params, buffers, X, train=True, key=random.key(0))
            b, new = apply(params, new, 1 - X, train=True, key=random.key(1))
            return (a * b).sum(), new

        return tree.value_and_grad(loss, params)

    assert_close(gradient(kind(dropout=0.5)), gradient(Plain(dropout=0.5)))


def test_a_recomputing_model_can_be_differentiated_twice_from_one_pass():
    x = X.clone().requires_grad_()
    results = []
    for model in (check_model(oddities.Reentrant(), X), Plain().eval()):
        logits = model(x)
        results.append([torch.autograd.grad(logits[:, k].sum(), x, None, True) for k in (0, 1)])
    assert_close(*results)


def test_a_function_round_a_reentrant_model_leaves_its_gradients_alone():
    module, x = oddities.Reentrant().eval(), X.clone().requires_grad_()
    module.head.bias.grad = torch.ones(5)
    (found,) = torch.autograd.grad(check_model(lambda z: module(z), X)(x).sum(), x)
    assert_close(found, torch.autograd.grad(Plain().eval()(x).sum(), x)[0])
    assert module.conv.weight.grad is None and torch.equal(module.head.bias.grad, torch.ones(5))


@pytest.mark.parametrize("new", [False, True])
def test_weight_norm(new):
    def build():
        module = Plain()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (nn.utils.parametrizations if new else nn.utils).weight_norm(module.conv)
        return module

    params, buffers, _ = functional(moved(build()))
    apply = check_model(build(), X, train=True).model.apply
    assert_close(by_us(apply, params, buffers, True), by_torch(moved(build()), True))
    assert_close(to_module(build(), params, buffers).eval()(X), moved(build()).eval()(X))
    assert models.count_model(build(), (3, 8, 8)).macs == 16 * 4 * 27 + 64 * 16 + 16 * 5


@pytest.mark.parametrize("kind", [oddities.Closing, oddities.Keeping, oddities.scripted])
def test_to_module_holds_the_given_weights(kind):
    params, buffers, _ = functional(moved(Plain()))
    assert_close(to_module(kind(), params, buffers).eval()(X), moved(Plain()).eval()(X))


def test_a_layer_that_merges_its_weights_in_inference():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -0.25 if mode else 0.25
                self.merged = not mode
            return super().train(mode)

        def forward(self, x):
            return F.linear(x, self.weight + (0 if self.merged else 0.25), self.bias)

    module = Plain()
    module.head.__class__ = Merging
    before, expected = module.head.weight.clone(), Plain().eval()
    expected.head.weight.data += 0.25
    params, buffers, apply = functional(module)
    for _ in range(2):
        assert_close(apply(params, buffers, X)[0], expected(X))
        assert_close(check_model(module, X, train=True)(X), expected(X))
    assert torch.equal(module.head.weight, before) and not module.head.merged


def test_a_copy_that_differs_from_the_module_is_not_used():
    gains = {}

    class Registered(Plain):
        def forward(self, x):
            return super().forward(x) * gains.get(id(self), 1.0)

    module = Registered()
    gains[id(module)] = 2.0
    assert_close(check_model(module, X)(X), 2 * Plain().eval()(X))


def test_a_cache_that_cannot_be_emptied_is_refused_for_training():
    class Deep(Plain):
        def __init__(self):
            super().__init__()
            self.caches = {"inner": {}}

        def late(self, x):
            bias = self.caches["inner"].setdefault("bias", self.hidden.bias.detach().clone())
            return F.linear(x, self.hidden.weight, bias).tanh()

    with pytest.raises(InputError, match="keeps something"):
        check_model(Deep(), X, train=True)
    assert_close(check_model(Deep(), X)(X), Plain().eval()(X))


def test_a_buffer_that_inference_writes_is_left_alone():
    class Counting(Plain):
        def forward(self, x):
            self.bn.num_batches_tracked += 1
            return super().forward(x) * self.bn.num_batches_tracked

    params, buffers, apply = functional(Counting())
    for _ in range(2):
        assert_close(apply(params, buffers, X)[0], Plain().eval()(X))


@pytest.mark.parametrize("name", ["levit_128s", "tiny_vit_5m_224"])
def test_timms_cached_attention_biases_follow_the_weights(name):
    module = models.create_model(models.ModelSpec(name, size=(64, 64)), seed=0)
    x = random.uniform(random.key(0), (1, 3, 64, 64))
    with torch.no_grad():
        module.eval()(x)
        params, buffers, apply = functional(module)
        first = apply(params, buffers, x)[0]
        for key, p in module.named_parameters():
            if "attention_biases" in key:
                p += 5 * random.normal(random.key(0), p.shape)
        expected = module.train().eval()(x)
        assert_close(apply(dict(module.named_parameters()), buffers, x)[0], expected, 0)
    assert not torch.equal(first, expected)


@pytest.mark.parametrize("kind", [Plain, oddities.Locked, oddities.Reentrant], ids=name_of)
def test_threads_do_not_see_each_others_weights(kind):
    barrier = threading.Barrier(2)

    class Waiting(kind):
        def late(self, x):
            try:
                barrier.wait(0.05)  # Lets the other thread in, unless it is kept out.
            except RuntimeError:
                barrier.abort()
            return super().late(x)

    apply, weights = functional(Waiting()).apply, [functional(m) for m in (Plain(), moved(Plain()))]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda model: by_us(apply, *model[:2], False), weights))
    assert_close(found, [by_torch(Plain(), False), by_torch(moved(Plain()), False)])


@pytest.mark.parametrize("squeeze", [False, True])
def test_one_logit_stands_for_two_classes(squeeze):
    checked = check_model((oddities.Squeezed if squeeze else Plain)(classes=1), X)
    expected = Plain(classes=1).eval()(X).sigmoid()[:, 0]
    assert checked.classes == 2 == models.count_outputs(Plain(classes=1), (3, 8, 8))
    for count in (1, 8):
        assert_close(checked(X[:count]).softmax(1)[:, 1], expected[:count])


@pytest.mark.parametrize("kind", oddities.CUT, ids=name_of)
def test_the_reason_for_a_missing_gradient_is_named(kind):
    checked = check_model(kind(), torch.zeros_like(X), train=True)
    assert oddities.CUT[kind] in checked.no_gradient
    assert_close(checked(X), kind().eval()(X))


def test_a_classifier_that_starts_at_zero_has_a_gradient():
    module = Plain()
    nn.init.zeros_(module.head.weight)
    assert check_model(module, X).no_gradient is None


def test_functions_arrays_and_gradients_that_are_not_finite():
    module, x = Plain().eval(), X * (X > 0.2)
    in_numpy = check_model(lambda z: z.numpy().reshape(len(z), -1)[:, :3], x)
    assert in_numpy.no_gradient and torch.equal(in_numpy(x), x.flatten(1)[:, :3])
    rooted = check_model(lambda z: module(torch.where(z > 0, z.sqrt(), z)), x)
    assert rooted.no_gradient is None and not rooted.finite


def test_the_door_works_in_inference_mode_and_on_an_exported_program():
    with torch.inference_mode():
        checked = check_model(Plain().double(), X.clone(), train=True)
    shapes = ({0: torch.export.Dim("n")},)
    exported = check_model(
        torch.export.export(Plain().eval(), (X,), dynamic_shapes=shapes).module(), X
    )
    for each in (checked, exported):
        assert each.no_gradient is None
        assert_close(each(X), Plain().eval()(X))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: (x.flatten(1), x), "logits alone.*tuple"),
        (lambda x: x, r"2×classes, but gave \(2, 3, 8, 8\)"),
        (nn.Linear(3, 2), "cannot take images of 3×8×8"),
        ("resnet18", "a module or a function"),
    ],
)
def test_what_gives_no_logits_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        check_model(model, X)


@pytest.mark.parametrize(
    "kind", [oddities.Keeping, oddities.Caching, oddities.Closing], ids=name_of
)
def test_nothing_is_kept_in_a_compiled_pass(kind):
    apply = torch.compile(check_model(kind(), X).model.apply, fullgraph=True, backend="eager")
    for module in (Plain(), moved(Plain())):
        assert_close(apply(*functional(module)[:2], X)[0], module.eval()(X))


def test_fixed_statistics():
    module, expected = Plain(), Plain()
    assert models.freeze(module, ["statistics"]) == []
    expected.train = lambda mode: expected
    expected.bn.eval()
    params, buffers, apply = functional(module)
    assert_close(by_us(apply, params, buffers, True), by_torch(expected, True))
    assert module.train().training and not module.bn.training
    with pytest.raises(InputError, match="no batch norm"):
        models.freeze(nn.Linear(2, 2), ["statistics"])


@pytest.mark.parametrize("sides", [(7, 7, 8, 8), (16, 24, 8, 8), (13, 57, 3, 8), (2, 1, 5, 1)])
def test_small_cnns_pooling_for_cuda_is_adaptive_pooling(sides):
    x = random.uniform(random.key(0), (2, 3, *sides[:2]))
    found = _averaging(x, sides[0], sides[2]) @ x @ _averaging(x, sides[1], sides[3]).T
    assert_close(found, F.adaptive_avg_pool2d(x, sides[2:]))
