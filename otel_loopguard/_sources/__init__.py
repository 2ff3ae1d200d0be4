"""Makes facts from spans."""
