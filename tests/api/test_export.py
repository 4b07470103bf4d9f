import errno
from pathlib import Path
from types import SimpleNamespace

import channels
import pytest
import torch

import fnrobust
from fnrobust import InputError

X, _ = channels.tensors(5)


class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.drop = channels.model(), torch.nn.Dropout()

    def forward(self, x):
        return SimpleNamespace(logits=self.drop(self.inner(x)))


def test_a_module_or_a_function_exports_its_logits_and_stays_as_it_was(tmp_path):
    module = Wrapped()
    with pytest.raises(InputError, match="--size"):
        fnrobust.export(module, tmp_path)
    for name, subject in (("a", module), ("b", lambda x: x.sum((2, 3)) / 4)):
        files = fnrobust.export(subject, tmp_path / name, size=8)
        torch.testing.assert_close(torch.export.load(files.program).module()(X), X.sum((2, 3)) / 4)
    assert files.any_size
    assert torch.export.load(files.program).module()(torch.ones(1, 3, 2, 6)).tolist() == [[3, 3, 3]]
    assert not fnrobust.export(module, tmp_path / "c", size=8).any_size
    Wrapped().load_state_dict(torch.load(tmp_path / "a" / "weights.pt", weights_only=True))
    assert module.training and all(p.requires_grad for p in module.parameters())


def test_a_full_disk_is_a_message_and_the_same_command_works_later(
    cli, trained, tmp_path, monkeypatch
):
    write = Path.write_bytes

    def until_full(path, content):
        write(path, content[:100] if "pt2" in path.name else content)
        if "pt2" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        result = cli("export", trained, "--out", tmp_path)
    assert result.status == 1 and "model.pt2: No space left" in result.err
    assert not list(tmp_path.iterdir())
    assert cli("export", trained, "--out", tmp_path).status == 0


def test_info_takes_objects():
    found = fnrobust.info(channels.model(), data=channels.tensors(9), size=8)
    assert (found.counts.parameters, found.counts.macs) == (192 * 3 + 3, 192 * 3)
    assert found.splits["all"]["counts"] == [3, 3, 3] and "579" in str(found)
