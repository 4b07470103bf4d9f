"""Typed results, and their forms for people: text, tables, figures and pages."""

from .table import Table

__all__ = ["Table"]
