"""Confirm an exported model's figure with pyautoattack, on the first 500 CIFAR-10 test images.

Usage: python confirm_export.py EXPORT/model.pt2 CIFAR10/test.npz. It does not import fnrobust.
"""

import sys

import numpy as np
import torch
from pyautoattack import AutoAttack

model, test = torch.export.load(sys.argv[1]).module(), np.load(sys.argv[2])
x = torch.from_numpy(test["images"][:500]).permute(0, 3, 1, 2).contiguous() / 255
y = torch.from_numpy(test["labels"][:500]).long()

attack = AutoAttack(model, norm="Linf", eps=8 / 255, seed=0, device="cpu")
for name, images in (("Clean", x), ("Robust", attack.run_standard_evaluation(x, y)[0])):
    print(f"{name}: {int((model(images).argmax(1) == y).sum())} of {len(y)}")
