"""Bounds on a model's values, over all the images that a threat model allows.

`trace` gives a model's graph, once. The rest are pure functions, which differentiate, vmap and
compile:

    bounds = crown(graph.bind(weights), region_of(threat, x))
    least = margins(bounds, y)

A proof must also cover the model's rounding, as `proved_margins` does.
"""

from ._backward import Bounds, LinearBound, backward, lower_bound, relu_inputs
from ._forward import crown, intervals
from ._graph import Graph, Network, Node, forward
from ._interval import Interval, dot
from ._linear import Dense
from ._margins import margin_rows, margins, proved_margins
from ._nonlinear import Lines, Relu
from ._region import Region, check_threat, region_of
from ._rule import Linear, Nonlinear, Step
from ._trace import trace

__all__ = [
    "Bounds",
    "Dense",
    "Graph",
    "Interval",
    "Linear",
    "LinearBound",
    "Lines",
    "Network",
    "Node",
    "Nonlinear",
    "Region",
    "Relu",
    "Step",
    "backward",
    "check_threat",
    "crown",
    "dot",
    "forward",
    "intervals",
    "lower_bound",
    "margin_rows",
    "margins",
    "proved_margins",
    "region_of",
    "relu_inputs",
    "trace",
]
