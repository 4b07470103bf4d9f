"""Speed-ups, for training and evaluation alike.

- `compile`, `graphs` and `quick`: torch.compile, CUDA graphs, and tuned kernels for a CPU.
- `check`: whether a speed-up gives the plain result, apart from rounding.
- `precision` and `switches`: autocast, and torch's global switches for TF32 and determinism.
- `memory`: how many images fit, and going on with fewer after running out.
"""
