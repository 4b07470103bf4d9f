"""Upgrading the description in a checkpoint's header to today's format.

Version 2 added references to frozen tensors, LoRA's adapters and `hf:` models. Version 3 added
`lora_on` and `files` to the spec. A field that a file lacks takes its default, except as below.
"""

from typing import Any

from ..errors import check_format

FORMAT_VERSION = 3


def upgrade_checkpoint(description: dict[str, Any], file: object) -> dict[str, Any]:
    """The description as it would be written today. One from a later release is refused."""
    version: Any = description.get("format_version")
    check_format(file, version, FORMAT_VERSION)
    upgraded = {**description, "format_version": FORMAT_VERSION}
    upgraded.pop("folder_inode", None)
    spec = description.get("spec")
    if version < 3 and isinstance(spec, dict) and spec.get("lora"):
        # These adapters were trained only where the model calls their layer.
        upgraded["spec"] = {**spec, "lora_on": "calls"}
    return upgraded
