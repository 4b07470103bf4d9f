"""Running one attack over many examples, and confirming what it finds."""
