"""From a module to a pure function of its weights."""
