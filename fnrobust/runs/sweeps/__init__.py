"""Sweeps: a run for each point of a grid, trained together where they can be stacked."""
