"""Files of weights: reading them safely, and putting them into a module."""
