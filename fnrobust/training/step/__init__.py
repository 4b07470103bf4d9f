"""The training step, as pure stages: load, attack, gradient, update and remember.

`stages` joins them, and is the place to start reading.
"""
