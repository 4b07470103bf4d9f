"""A regression: an image is broken if an output can be moved further from its label than allowed.

fnrobust evaluate --model net.py:build --data ages.npz --goal regression:0.1
"""

import torch

import fnrobust
from fnrobust import goals

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 1))
x = torch.rand(100, 3, 8, 8)
y = model(x)[:, 0].detach() + 0.05 * torch.randn(100)

goal = goals.Regression(tolerance=0.1)
report = fnrobust.evaluate(model, (x, y), eps="2/255", suite="short", goal=goal)
print(report.clean_correct, "are within 0.1, and", report.robust_correct, "stay so under attack")
