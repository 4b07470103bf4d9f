"""Speed-ups, for training and evaluation alike. None changes what is computed, beyond rounding."""
