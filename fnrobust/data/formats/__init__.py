"""The readers, one for each way in which labelled images are stored."""
