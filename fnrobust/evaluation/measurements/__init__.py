"""What can be measured. Each measurement is a value that the engine runs."""
