"""`loopguard report`: what the guard stopped, or would have, and what to do about it."""
