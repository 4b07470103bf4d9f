"""`train` and `sweep`, which load a configuration, build it and run it."""
