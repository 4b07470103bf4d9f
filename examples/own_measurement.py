"""A measurement of your own: the accuracy under Gaussian noise, beside that under attack.

fnrobust evaluate runs/pgd --measure examples/own_measurement.py:NoiseAccuracy
"""

import torch

import fnrobust
from fnrobust import evaluation, random


class NoiseAccuracy(evaluation.Measurement):
    name = "noise"

    def __init__(self, sigma=0.1):
        self.sigma = sigma

    def run(self, engine):
        def classify(x, y, key):  # One batch. Each image has its own key, and so its own noise.
            noisy = x + self.sigma * random.normal(key, x.shape[1:])
            return {"correct": engine.logits(noisy.clamp(0, 1)).argmax(1) == y}

        # The engine shares the batches among processes, shows progress, and resumes.
        correct = engine.map("noise", classify)["correct"]
        return {"sigma": self.sigma, "accuracy": correct.double().mean()}


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))
    x = torch.rand(100, 3, 8, 8)
    data = x, model(x).argmax(1)
    report = fnrobust.evaluate(model, data, eps="1/255", suite="pgd", measure=NoiseAccuracy())
    print(report.measurements["noise"]["accuracy"], report.robust_accuracy)
