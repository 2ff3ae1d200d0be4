"""Makes facts from spans, in each vendor's dialect."""
