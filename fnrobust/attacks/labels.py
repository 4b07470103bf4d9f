"""The attacks for a model that gives labels alone. They read only whether a point fools it."""

from ._hop_skip_jump import hop_skip_jump_for_evaluation
from ._rays import rays_for_evaluation
from .table import AttackKind

RAYS = AttackKind(
    "Flips blocks of signs, under linf",
    search=rays_for_evaluation,
    title="RayS",
    family="label",
    loss="margin",
    steps=5000,
)
HOP_SKIP_JUMP = RAYS._replace(
    summary="Walks along the boundary, under l2 or linf",
    search=hop_skip_jump_for_evaluation,
    title="HopSkipJump",
)
