"""Whether a saved run may resume: it must have the same configuration, data and probes."""
