"""An attack and an optimiser from outside the package, trained compiled, and then evaluated."""

import tempfile

from fnrobust import attacks, data, evaluation, models, optim, runs, training, tree

threat = attacks.linf(0.1)


def momentum_attack(score, x, key):
    """Three steps along the signs of a running sum of gradients (Dong et al. 2018)."""
    z, velocity = threat.sample(key, x), 0
    for _ in range(3):
        _, _, grad = tree.value_and_grad(lambda at: (score(at), None), z)
        velocity = velocity + grad / (grad.abs().mean((1, 2, 3), keepdim=True) + 1e-12)
        z = threat.project(z + threat.eps / 2 * threat.ascend(velocity), x)
    return z


def signum(lr):
    """Descend along the sign of the momentum (Bernstein et al. 2018)."""

    def update(grads, momentum, params):
        momentum = tree.map(lambda m, g: 0.9 * m + 0.1 * g, momentum, grads)
        return tree.map(lambda m: -lr * m.sign(), momentum), momentum

    return optim.Transform(tree.zeros_like, update)


splits, spec = data.open_data("fashion-mnist-sample"), models.ModelSpec(channels=1, size=(28, 28))
loader = data.Loader(splits.train, batch_size=64)
experiment = runs.Experiment(
    module=models.create_model(spec, seed=0),
    spec=spec,
    method=lambda lr: training.Method(training.adversarial(momentum_attack), signum(lr)),
    settings={"lr": optim.RateSchedule().build(1e-3, 2, loader.steps_per_epoch)},
    loader=loader,
    epochs=2,
    validation=runs.Validation(splits.val, attacks.pgd(threat, steps=10)),
    execution=training.Execution(compile=True),
)
with tempfile.TemporaryDirectory() as out:
    runs.fit(experiment, out)
    module = runs.load_checkpoint(f"{out}/best.safetensors").module()

(test,) = data.eval_batches(splits.test.limit(200), loader.preprocess, 200)
result = evaluation.evaluate(module, test.x, test.y, threat, [momentum_attack, "pgd"])
print(f"{result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} under both attacks")
