"""Errors and files, which every layer needs. Nothing here imports torch."""
