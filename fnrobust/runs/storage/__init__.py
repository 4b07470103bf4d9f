"""What a run keeps on disk or at a URL."""
