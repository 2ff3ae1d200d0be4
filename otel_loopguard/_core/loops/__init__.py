"""Facts go into a `LoopTree`, and events come out."""
