"""The ordinary PyTorch loops that the step is measured against. They use nothing of fnrobust."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


class Workload(NamedTuple):
    """A model and a method: pgd, fgsm, trades, arwp (with PGD-10) or apgd.

    With `lora`, the model is pretrained, and only adapters of that rank and its head train.
    """

    model: str
    method: str
    size: int
    lora: int = 0

    @property
    def eps(self) -> float:
        return 4 / 255 if self.method == "apgd" else 8 / 255

    @property
    def steps(self) -> int:
        return {"fgsm": 1, "apgd": 2}.get(self.method, 10)

    @property
    def step_size(self) -> float:
        return 10 / 255 if self.method == "fgsm" else 2 / 255


SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
ADAMW = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.05}
EMA_DECAY, SIGMA, ETA, BETA = 0.9999, 0.001, 0.1, 0.99


class Loop:
    """A competent loop: channels-last, fused optimisers, input gradients only, no waiting.

    Attributes:
        start: If set, the attack's next start, so that a step can be compared with another's.
    """

    def __init__(
        self, work: Workload, module: nn.Module, device: torch.device, kind: str = "eager"
    ) -> None:
        self.work, self.start = work, None
        self.module = copy.deepcopy(module).to(device, memory_format=torch.channels_last)
        self.call = torch.compile(self.module) if kind == "compiled-module" else self.module
        self.params = [p for p in self.module.parameters() if p.requires_grad]
        self.autocast = lambda: torch.autocast(device.type, torch.bfloat16, device.type == "cuda")
        self.average = None
        if work.method == "apgd":
            self.optimizer = torch.optim.AdamW(self.params, fused=True, **ADAMW)
            self.average = AveragedModel(self.module, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY))
        else:
            self.optimizer = torch.optim.SGD(self.params, fused=True, **SGD)
        self.fisher = [torch.zeros_like(p) for p in self.params] if work.method == "arwp" else []
        self.attack: Callable[[Tensor, Tensor], Tensor]
        self.attack = self._apgd if work.method == "apgd" else self._pgd
        if kind == "torchattacks":
            self.attack = self._from_torchattacks()

    def tensors(self) -> list[Tensor]:
        """All that is kept between steps."""
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        averaged = list(self.average.state_dict().values()) if self.average else []
        return [*self.module.state_dict().values(), *moments, *averaged, *self.fisher]

    def step(self, x: Tensor, y: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        self.module.eval().requires_grad_(False)
        with self.autocast():
            z = self.attack(x, y).contiguous(memory_format=torch.channels_last)
        self.module.train()
        for parameter in self.params:
            parameter.requires_grad_(True)
        originals = self._add_noise() if self.fisher else None
        with self.autocast():
            if self.work.method == "trades":
                clean = self.call(x)
                loss = F.cross_entropy(clean, y) + 6 * _kl(clean, self.call(z)).mean()
            else:
                loss = F.cross_entropy(self.call(z), y)
        loss.backward()
        if originals is not None:
            with torch.no_grad():
                grads = [p.grad for p in self.params]
                torch._foreach_copy_(self.params, originals)
                torch._foreach_mul_(self.fisher, BETA)
                torch._foreach_addcmul_(self.fisher, grads, grads)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average is not None:
            self.average.update_parameters(self.module)
        return loss.detach()

    @torch.no_grad()
    def _add_noise(self) -> list[Tensor]:
        originals = [p.clone() for p in self.params]
        for p, f in zip(self.params, self.fisher, strict=True):
            rest = tuple(range(1, p.ndim))
            norm = torch.linalg.vector_norm(p, dim=rest or None, keepdim=True)
            energy = f.sum(rest, keepdim=True) if rest else f
            p.addcmul_(torch.randn_like(p), SIGMA * norm * (1 + ETA * energy).rsqrt())
        return originals

    def _pgd(self, x: Tensor, y: Tensor) -> Tensor:
        eps = self.work.eps
        low, high = (x - eps).clamp_(min=0), (x + eps).clamp_(max=1)
        z = x + torch.empty_like(x).uniform_(-eps, eps) if self.start is None else self.start
        z, self.start = z.clamp(low, high).contiguous(memory_format=torch.channels_last), None
        with torch.no_grad():
            clean = self.call(x) if self.work.method == "trades" else None
        for _ in range(self.work.steps):
            logits = self.call(z.requires_grad_())
            loss = F.cross_entropy(logits, y) if clean is None else _kl(clean, logits).mean()
            (grad,) = torch.autograd.grad(loss, z)
            z = z.detach().add_(grad.sign(), alpha=self.work.step_size).clamp_(low, high)
        return z

    def _apgd(self, x: Tensor, y: Tensor) -> Tensor:
        """Two steps from x, neither of which is ever halved. The last gradient is skipped."""
        eps = self.work.eps
        low, high = (x - eps).clamp_(min=0), (x + eps).clamp_(max=1)
        z, best, best_loss = x, x, torch.full_like(y, -torch.inf, dtype=torch.float32)
        for t in range(3):
            with torch.set_grad_enabled(t < 2):
                z = z.detach().requires_grad_(t < 2)
                loss = F.cross_entropy(self.call(z), y, reduction="none")
            better = loss > best_loss
            best = torch.where(better[:, None, None, None], z.detach(), best)
            best_loss = torch.where(better, loss.detach(), best_loss)
            if t < 2:
                (grad,), z = torch.autograd.grad(loss.sum(), z), z.detach()
                ahead = (z + 2 * eps * grad.sign()).clamp_(low, high)
                z = (z + 0.75 * (ahead - z) + 0.25 * (z - x)).clamp_(low, high) if t else ahead
        return best

    def _from_torchattacks(self) -> Callable[[Tensor, Tensor], Tensor]:
        import torchattacks

        work = self.work
        if work.method == "fgsm":
            return torchattacks.FFGSM(self.module, eps=work.eps, alpha=work.step_size)
        kind = torchattacks.TPGD if work.method == "trades" else torchattacks.PGD
        return kind(self.module, eps=work.eps, alpha=work.step_size, steps=work.steps)


def _kl(clean: Tensor, logits: Tensor) -> Tensor:
    log_p, log_q = clean.float().log_softmax(1), logits.float().log_softmax(1)
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)
