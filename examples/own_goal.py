"""A goal of your own: an image is broken only if its class drops out of the top k.

fnrobust evaluate runs/pgd --goal examples/own_goal.py:OutOfTopK
"""

import torch

import fnrobust
from fnrobust import goals


class OutOfTopK(goals.Goal):
    def __init__(self, k=2):
        self.k = k

    @property
    def name(self):
        return f"top-{self.k}"

    def margin(self, outputs, y):
        """Positive where k other classes beat the true one. Attacks climb it."""
        true = outputs.gather(1, y[:, None])[:, 0]
        others = outputs.scatter(1, y[:, None], -torch.inf)
        return others.topk(self.k).values[:, -1] - true


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))
    x = torch.rand(100, 3, 8, 8)
    data = x, model(x).argmax(1)
    report = fnrobust.evaluate(model, data, eps="4/255", suite="pgd", goal=OutOfTopK())
    print(report.robust_correct, "of", report.n, "keep their class in the top 2")
