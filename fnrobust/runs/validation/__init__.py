"""Measuring weights on held-out data: after each epoch, and with a full attack at the end."""
