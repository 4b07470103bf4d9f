"""From recipes, files and flags to a `Config`, and back to a file."""
