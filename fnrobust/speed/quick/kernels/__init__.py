"""Kernels that beat those of torch on a CPU, and the Python that builds and calls them."""
