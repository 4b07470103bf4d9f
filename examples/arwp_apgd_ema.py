"""A step with ARWP, APGD and EMA, built from the pure functions alone."""

import torch.nn.functional as F

from fnrobust import attacks, data, models, optim, random, tree

module = models.create_model(models.ModelSpec(channels=1), seed=0)
params, buffers, apply = models.functional(module)
attack = attacks.apgd(attacks.linf(0.1), steps=2)
noise, optimizer, ema = optim.arwp(0.005), optim.adamw(2e-3), optim.ema(0.9)


def grad_fn(params, batch):
    def loss(params):
        logits, new_buffers = apply(params, batch["buffers"], batch["x"], train=True)
        return F.cross_entropy(logits, batch["y"]), new_buffers

    value, buffers, grads = tree.value_and_grad(loss, params)
    return grads, (value, buffers)


def step(state, x, y, key):  # torch.compile(step, fullgraph=True) works too.
    params, buffers, moments, fisher, average = state
    attack_key, noise_key = random.split(key)
    x = attack(lambda z: attacks.cross_entropy(apply(params, buffers, z)[0], y), x, attack_key)
    batch = {"x": x, "y": y, "buffers": buffers}
    grads, fisher, (loss, buffers) = noise.apply(grad_fn, params, fisher, batch, noise_key)
    updates, moments = optimizer.update(grads, moments, params)
    params = tree.add(params, updates)
    return (params, buffers, moments, fisher, ema.update(average, (params, buffers))), loss


state = params, buffers, optimizer.init(params), noise.init(params), ema.init((params, buffers))
for i, batch in enumerate(data.Loader(data.open_source("fashion-mnist-sample"), 64).batches()):
    state, loss = step(state, batch.x / 255, batch.y, random.fold(random.key(0), i))
print(f"Adversarial loss after one epoch: {loss:.2f}")
