"""Preconditioning with the curvature of each layer: K-FAC and EKFAC."""
