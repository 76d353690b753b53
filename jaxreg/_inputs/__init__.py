"""From what callers pass to checked arrays, names and options."""
