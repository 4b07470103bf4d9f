"""How torch's safe unpickler spells the names in a file."""

from torch._utils import IMPORT_MAPPING, NAME_MAPPING


def current_name(module: str, name: str) -> str:
    """Protocol 2 writes the names of Python 2, and torch looks up those of today."""
    return ".".join(NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))
