"""`loopguard install`, `uninstall` and `hook`."""
