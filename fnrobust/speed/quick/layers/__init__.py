"""Fused layers as values. One call of torch begins a layer, and each later call adds a step to it.

The functions and methods that read a call take that call's own arguments. They return None for a
call that they do not understand in full, which torch then runs or refuses.
"""

from .convolution import Convolution
from .normalization import Normalization

Layer = Convolution | Normalization
