"""Upgrading the description in a run's `state.safetensors`. Its tensors have never changed.

1. Knew the data by a sample of 64 images, and nothing of the model or the method.
2. Added the data's digest, the configuration, and what the model and the method compute.
3. Added references to frozen tensors.
4. Keeps the outputs of all probes in one form, and those of the saved weights apart.
"""

from typing import Any

FORMAT_VERSION = 4

_SOURCES = ("the training data", "the second source", "the validation data")


def upgrade_run_state(description: dict[str, Any]) -> dict[str, Any]:
    """A description of any version, in today's format."""
    version = description["format_version"]
    if version == FORMAT_VERSION:
        return description
    upgrade = _from_version_1 if version == 1 else _from_version_2_or_3
    return {**description, **upgrade(description["identity"]), "format_version": FORMAT_VERSION}


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    samples = {name: old[name] for name in _SOURCES if old.get(name) is not None}
    identity: dict[str, Any] = {
        "options": None,
        "epochs": None,
        "facts": {name: value for name, value in old.items() if name not in samples},
        "samples": samples,
        "parts": {},
        "method": {},
        "machine": [],
        "holds_statistics": False,
    }
    return {"identity": identity, "latest": {"model": {}, "settings": []}}


def _from_version_2_or_3(old: dict[str, Any]) -> dict[str, Any]:
    has_hook = {name: hook is not None for name, hook in old["hooks"].items()}
    figures = {name: [[value] for value in values] for name, values in old["figures"].items()}
    identity = {
        "options": old["options"],
        "epochs": old["epochs"],
        "facts": old["exact"],
        "parts": {**old["built"], **has_hook, **_validation_parts(old["built"]["the validation"])},
        "method": {**figures, **old.get("sketches", {})},
        "machine": old["machine"],
        # A state that does not say so is of a release whose frozen layers updated their statistics.
        "holds_statistics": old.get("holds_statistics", False),
    }
    model = {"what the model computes": [old["logits"]]}
    return {"identity": identity, "latest": {"model": model, "settings": old["settings"]}}


def _validation_parts(old: list[Any] | None) -> dict[str, Any]:
    """The attack was described by a list if it was the library's, and else by true or false."""
    if old is None:
        return {}
    criterion, flip, attack = old
    parts = {"the validation": [criterion, flip, bool(attack)]}
    if isinstance(attack, list):
        parts["the validation's attack"] = attack
    return parts
