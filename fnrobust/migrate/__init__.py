"""Upgrading stored files as they are opened. All other code knows only today's formats."""
