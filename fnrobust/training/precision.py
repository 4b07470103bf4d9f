from ..speed.precision import autocast, widen  # noqa: F401
from .loss_scale import scale_gradient  # noqa: F401
