"""Running any measurement: in batches, on several processes, with progress and resuming."""
