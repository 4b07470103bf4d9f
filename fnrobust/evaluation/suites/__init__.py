"""Suites: which attacks run, in what order, and with what budget."""
