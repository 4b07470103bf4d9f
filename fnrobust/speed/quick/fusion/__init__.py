"""Fusing the calls of an eager forward pass into layers, without the model's code noticing."""
