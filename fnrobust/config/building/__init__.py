"""From a `Config` to the `runs.Experiment` that it describes."""
