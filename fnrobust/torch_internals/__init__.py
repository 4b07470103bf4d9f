"""Living with torch: its compiler, its transforms, and its private names."""
