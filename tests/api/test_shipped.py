"""Models as they are shipped: ONNX, torch.export and TorchScript files."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fnrobust
from fnrobust import InputError, models, runs
from fnrobust.data import Preprocess
from fnrobust.opening import find_model, open_model

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::DeprecationWarning")

with torch.random.fork_rng():
    torch.manual_seed(0)
    NETWORK = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()
    X = torch.randint(256, (24, 3, 8, 8)) / 255
NETWORK.requires_grad_(False)
Y = NETWORK(X).argmax(1)
SETTINGS = {"data": (X, Y), "suite": "pgd", "eps": 0.02, "quiet": True}


def write_onnx(path, shape=("N", 3, 8, 8), first=(), last=(), dtype=1, output_type=1):
    """NETWORK by hand, between some more nodes. Those begin at x, and end at y."""
    node = onnx.helper.make_node
    nodes = [
        *first,
        node("Conv", ["z" if first else "x", "0.weight", "0.bias"], ["a"]),
        node("Relu", ["a"], ["b"]),
        node("Reshape", ["b", "rows"], ["c"]),
        node("Gemm", ["c", "3.weight", "3.bias"], ["d" if last else "y"], transB=1),
        *last,
    ]
    constants = {name: t.numpy() for name, t in NETWORK.state_dict().items()}
    constants["rows"] = np.array([-1 if shape[0] == "N" else shape[0], 288])
    constants["levels"] = np.array(255, np.float32)
    graph = onnx.helper.make_graph(
        nodes,
        "network",
        [onnx.helper.make_tensor_value_info("x", dtype, shape)],
        [onnx.helper.make_tensor_value_info("y", output_type, None)],
        [onnx.numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path, "protobuf")
    return path


def opened(path):
    return open_model(find_model(path, trust_code=True), Preprocess(size=(8, 8)))


def gradient(model):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(model(x)[:, 0].sum(), x)[0]


class ChannelsLast(nn.Module):
    """It takes one image at a time."""

    def __init__(self):
        super().__init__()
        self.network = NETWORK

    def forward(self, x):
        return self.network(x.permute(0, 3, 1, 2)).view(1, 4)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The endings of the first three do not give their formats away."""
    folder, node = tmp_path_factory.mktemp("shipped"), onnx.helper.make_node
    one = X[:1].permute(0, 2, 3, 1)
    torch.jit.trace(ChannelsLast(), one).save(folder / "script.pth")
    with (folder / "program.bin").open("wb") as file:
        torch.export.save(torch.export.export(ChannelsLast(), (one,)), file)
    from_bytes = [
        node("Cast", ["x"], ["p"], to=1),
        node("Div", ["p", "levels"], ["q"]),
        node("Transpose", ["q"], ["z"], perm=[0, 3, 1, 2]),
    ]
    return {
        "TorchScript": folder / "script.pth",
        "torch.export": folder / "program.bin",
        "ONNX": write_onnx(folder / "graph.bin"),
        "fives of bytes": write_onnx(folder / "b.onnx", (5, 8, 8, 3), from_bytes, dtype=2),
    }


@pytest.mark.parametrize("kind", ["TorchScript", "torch.export", "ONNX", "fives of bytes"])
def test_a_file_gives_the_logits_and_gradients_of_its_model(files, kind):
    module = opened(files[kind]).module
    torch.testing.assert_close(module(X), NETWORK(X))
    torch.testing.assert_close(gradient(module), gradient(NETWORK))


def test_a_file_is_evaluated_as_its_model_is(files):
    expected = fnrobust.evaluate(NETWORK, limit=8, **SETTINGS)
    report = fnrobust.evaluate(files["ONNX"], limit=8, **SETTINGS)
    assert 0 < expected.robust_correct < 8 and not report.warnings
    assert report.examples.robust == expected.examples.robust


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_int8_has_the_outputs_of_its_runtime_and_nearly_the_float_gradient(form, tmp_path):
    class Images(quantization.CalibrationDataReader):
        batches = iter([{"x": X.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    source, path = write_onnx(tmp_path / "float.onnx"), tmp_path / "int8.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(source, path, Images(), layout, per_channel=True)
    session = onnxruntime.InferenceSession(path)
    alone = np.concatenate([session.run(None, {"x": x[None].numpy()})[0] for x in X])
    module = opened(path).module
    assert np.array_equal(module(X.clone().requires_grad_()).detach(), alone)
    assert not np.allclose(alone, NETWORK(X), atol=1e-4)
    similarity = torch.cosine_similarity(gradient(module).flatten(1), gradient(NETWORK).flatten(1))
    assert similarity.median() > 0.97


def test_a_form_that_disagrees_with_the_runtime_gives_no_gradient(files, monkeypatch):
    monkeypatch.setattr("onnx2pytorch.ConvertModel.forward", lambda self, x: 1.1 * NETWORK(x))
    model = opened(files["ONNX"])
    assert "other outputs" in model.weights
    assert not model.module(X.clone().requires_grad_()).requires_grad


@pytest.mark.parametrize("kind", ["TorchScript", "torch.export"])
def test_a_file_that_can_run_code_is_loaded_only_on_trust(files, kind, cli, toy, monkeypatch):
    for loader in ("torch.jit.load", "torch.export.load"):
        monkeypatch.setattr(loader, lambda *_, **__: pytest.fail("It was loaded."))
    result = cli("evaluate", files[kind], "--data", toy)
    assert result.status == 2 and "--trust-code" in result.err
    naming = runs.Checkpoint(
        spec=models.ModelSpec(str(files[kind])), preprocess=Preprocess(), classes="ab", weights={}
    )
    with pytest.raises(InputError, match="only be evaluated"):
        replace(naming, location="theirs").module()


def test_what_needs_layers_names_the_format(files, cli, train, toy, tmp_path):
    path = files["ONNX"]
    for result in (
        cli("evaluate", "--weights", path, "--data", toy),
        cli("evaluate", "--model=small-cnn", "--weights", path, "--data", toy),
        cli("info", path),
        cli("export", path, "--out", tmp_path / "export"),
        train("--weights", path),
        train("--model", path),
    ):
        assert result.status == 2 and "ONNX" in result.err and "damaged" not in result.err


def test_a_damaged_or_unsupported_file_gets_a_message(files, tmp_path):
    (cut := tmp_path / "cut.onnx").write_bytes(files["ONNX"].read_bytes()[:2000])
    (keras := tmp_path / "model.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(64))
    custom = write_onnx(tmp_path / "c.onnx", last=[onnx.helper.make_node("Mine", ["d"], ["y"])])
    causes = {cut: "truncated or damaged", keras: "Convert it to ONNX", custom: "Mine"}
    for path, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            fnrobust.evaluate(path, **SETTINGS)
    with pytest.raises(InputError, match="only images of 8×8"):
        fnrobust.evaluate(files["ONNX"], size=16, **SETTINGS)


@pytest.mark.slow
def test_an_export_opens_with_its_classes_and_needs_no_trust(tmp_path):
    written = fnrobust.export(NETWORK, tmp_path, size=8, classes=[*"abcd"], onnx=True)
    assert __file__.encode() not in written.onnx.read_bytes()
    moved = written.onnx.rename(tmp_path.parent / "moved.onnx")
    (logits,) = onnxruntime.InferenceSession(moved).run(["logits"], {"images": X.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), NETWORK(X))
    for subject in (moved, tmp_path):
        model = open_model(find_model(subject), Preprocess())
        assert model.classes == tuple("abcd") and model.preprocess.size == (8, 8)
