"""Threat models: the images that an attacker may put in place of a clean one."""

from ._eight_bits import check_8_bit, is_8_bit, nearest_8_bit, round_within, size_in_8_bits
from ._l0 import L0, l0
from ._norms import L1, L2, Linf, l1, l2, linf
from ._patch import Patch, patch
from ._pixels import Pixels
from ._solvers import sparse_sign
from ._table import THREAT_MODELS, ThreatKind, parse_number, threat_model
from ._threat_model import (
    SLACK,
    UNIT,
    Region,
    ThreatModel,
    box_bounds,
    check_box,
    copy_with,
    defines,
    lacking,
    outside_box,
    project_if_outside,
    widest_radius,
)
from ._union import Alternating, split_threats

__all__ = [
    "L0",
    "L1",
    "L2",
    "SLACK",
    "THREAT_MODELS",
    "UNIT",
    "Alternating",
    "Linf",
    "Patch",
    "Pixels",
    "Region",
    "ThreatKind",
    "ThreatModel",
    "box_bounds",
    "check_8_bit",
    "check_box",
    "copy_with",
    "defines",
    "is_8_bit",
    "l0",
    "l1",
    "l2",
    "lacking",
    "linf",
    "nearest_8_bit",
    "outside_box",
    "parse_number",
    "patch",
    "project_if_outside",
    "round_within",
    "size_in_8_bits",
    "sparse_sign",
    "split_threats",
    "threat_model",
    "widest_radius",
]
