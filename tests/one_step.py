"""The one-step methods, and each again in plain PyTorch."""

import torch
import torch.nn.functional as F
from remembering import DATA, EPS, POSITIONS, descend, first_wins, net

from fnrobust import attacks, optim, random, training

METHODS = ["n-fgsm", "fgsm-pgi", "nuat", "free"]


def method(name, world=None, augment=None):
    def build(eps):
        threat, shared = attacks.linf(eps), {"smoothing": 0.4, "world": world}
        if name == "n-fgsm":
            attack = attacks.n_fgsm(threat)
            objective = training.adversarial(attack, smoothing=0.4, smoothed_attack=True)
        elif name == "fgsm-pgi":
            objective = training.fgsm_pgi(threat, reset_every=2, **shared)
        elif name == "nuat":
            objective = training.nuat(threat, progress=0.5, **shared)
        else:
            objective = training.free(threat, smoothing=0.4)
        return training.Method(objective, optim.sgd(0.3), augment=augment)

    return build


def found(state):
    """The weights, and what the method keeps that is not rounded."""
    kept = state.objective
    return state.params, kept and (kept.memory.get("delta"), kept.shared)


def by_torch(name, seed=0, eps=EPS, **options):
    """What `found` should give after the three batches."""
    module = net(seed)
    kept = _LOOPS[name](module, eps, **options)
    return dict(module.state_dict()), kept


def _batches():
    """Each with the uniform draws in [−1, 1] that the attack's keys give."""
    for step, rows in enumerate(POSITIONS):
        keys = random.fold(random.split(random.fold(random.key(0), step), 4)[1], torch.arange(8))
        yield rows, DATA.x[rows], DATA.y[rows], random.uniform(keys, (3, 8, 8), -1, 1)


def _loss(logits, y):
    return F.cross_entropy(logits, y, label_smoothing=0.4)


def _gradient(function, z):
    z = z.detach().requires_grad_()
    return torch.autograd.grad(function(z), z)[0]


def _project(z, x, eps):
    return z.clamp(x - eps, x + eps).clamp(0, 1).detach()


def _n_fgsm(module, eps):
    for _, x, y, noise in _batches():
        z = (x + 2 * eps * noise).clamp(0, 1)
        grad = _gradient(lambda z, y=y: _loss(module(z), y), z)
        descend(module, _loss(module((z + eps * grad.sign()).clamp(0, 1)), y))


def _fgsm_pgi(module, eps, augmented=None):
    """As in the authors' code, only the images are augmented, and not the kept perturbations."""
    deltas, momenta, visits = torch.zeros(12, 3, 8, 8), torch.zeros(12, 3, 8, 8), torch.zeros(12)
    for step, (rows, x, y, noise) in enumerate(_batches()):
        x = x if augmented is None else augmented[step]
        delta, momentum, fresh = eps * deltas[rows], momenta[rows], visits[rows] % 2 == 0
        delta[fresh], momentum[fresh] = eps * noise[fresh].sign(), 0
        start = _project(x + delta, x, eps)
        grad = _gradient(lambda z, y=y: _loss(module(z), y), start)
        logits = module(_project(start + eps * grad.sign(), x, eps))
        descend(module, _loss(logits, y) + 10 * F.mse_loss(logits, module(start)))
        momentum = grad / grad.abs().sum() + 0.3 * momentum
        ahead = _project(start + eps * momentum.sign(), x, eps)
        first_wins(deltas, rows, ((ahead - x) / eps).half().float())
        first_wins(momenta, rows, momentum)
        visits[rows] += 1
    return deltas.half(), None


def _nuat(module, eps):
    for step, (_, x, y, noise) in enumerate(_batches()):

        def penalty(z, x=x):
            return 2 * torch.linalg.matrix_norm(module(x) - module(z), "nuc") / len(x)

        start = (x + eps / 2 * noise.sign()).clamp(0, 1)
        grad = _gradient(lambda z, y=y, on=step % 2: _loss(module(z), y) + on * penalty(z), start)
        descend(module, _loss(module(x), y) + penalty(_project(start + eps * grad.sign(), x, eps)))
    return None, torch.tensor(3)


def _free(module, eps):
    delta = 0
    for _, x, y, _ in _batches():
        z = _project(x + delta, x, eps).requires_grad_()
        descend(module, _loss(module(z), y))
        delta = z.detach() - x + eps * z.grad.sign()
    return None, delta


_LOOPS = dict(zip(METHODS, [_n_fgsm, _fgsm_pgi, _nuat, _free], strict=True))
