"""Stand-ins for other libraries' classes, so that a script moves here by changing one import."""

from ._autoattack import AutoAttack

__all__ = ["AutoAttack"]
