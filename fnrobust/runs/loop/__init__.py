"""The training loop: `fit`, the steps, and what a run does between them."""
