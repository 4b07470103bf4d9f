"""The optimisers, each a `Transform` from gradients to updates."""
