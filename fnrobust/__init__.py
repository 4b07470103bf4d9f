"""Train and evaluate adversarially robust image classifiers, with pure functions.

Import what you need from the subpackages. This module stays free of torch, so that the
command line starts quickly.
"""

from ._errors import InputError, RunError

__version__ = "0.1.0"

__all__ = ["InputError", "RunError", "__version__"]
