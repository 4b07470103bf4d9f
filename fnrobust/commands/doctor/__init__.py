"""Checking that this machine computes correctly, and measuring what each speed-up gains on it."""

from ._diagnosis import Check, Diagnosis, doctor

__all__ = ["Check", "Diagnosis", "doctor"]
