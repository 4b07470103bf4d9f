"""The quick form of a model: its own code, run with quicker operations in place of some of torch's.

Nothing here is public. `Execution.tuned` and evaluation turn it on. From the bottom up:

- `kernels`: C++ for 3×3 convolutions and batch norm on a CPU.
- `layers`: a convolution or a batch norm as a value, which later calls such as a ReLU can join.
- `fusion`: catches the model's calls during an eager pass, and makes layers of them.
- `blocks`: C++ for transformers and ConvNeXts, in float32 and in 8 bits, and its own catching.
- `_form`: chooses what to use for a model, and checks the result once.

It catches calls, and does not swap modules or trace a graph, because a ReLU or a residual sum is
often a function in `forward`, and a model may branch on its data. A ResNet's step is about twice as
fast for it (benchmarks/step_throughput.py), and tests/quick/test_exact.py shows that it is exact.
"""

from ._form import PLAIN, Form, Response, for_attacks, quicken, require_int8
from ._survey import Kernels, Survey
from .kernels.library import describe

__all__ = [
    "PLAIN",
    "Form",
    "Kernels",
    "Response",
    "Survey",
    "describe",
    "for_attacks",
    "quicken",
    "require_int8",
]
