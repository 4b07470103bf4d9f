"""The quick form of a model: its own code, run with quicker operations in place of some of torch's.

Nothing here is public. `Execution.tuned` and evaluation turn it on.
"""

from ._form import PLAIN, Form, Response, contrast, for_attacks, quicken
from ._kernels import describe
from ._survey import Survey

__all__ = ["PLAIN", "Form", "Response", "Survey", "contrast", "describe", "for_attacks", "quicken"]
