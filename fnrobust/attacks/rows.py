"""Old import paths, until their last users have moved."""

# ruff: noqa: F401
from ..rows import per_row as wide
from ..rows import row_axes as axes
from ..rows import row_sum as total
from ..rows import where_rows as pick
