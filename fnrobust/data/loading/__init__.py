"""From a source to batches, for training and for evaluation."""
