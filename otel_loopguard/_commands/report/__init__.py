"""`loopguard report`, and the journals and recordings that it reads."""
