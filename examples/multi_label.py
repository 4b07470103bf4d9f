"""A multi-label model: an image is broken if any one of its labels can be flipped.

fnrobust evaluate --model net.py:build --data tags.npz --goal multi-label
"""

import torch

import fnrobust
from fnrobust import goals

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
x = torch.rand(100, 3, 8, 8)
y = model(x) > 0  # A column for each label.

goal = goals.MultiLabel(threshold=0.5)
report = fnrobust.evaluate(model, (x, y), eps="2/255", suite="short", goal=goal)
print(report.robust_correct, "of", report.n, "keep all three of their labels")
