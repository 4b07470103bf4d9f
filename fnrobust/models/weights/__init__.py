"""Weights: fetching them, reading them from files, and putting them into a module."""
