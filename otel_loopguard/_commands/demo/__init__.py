"""`loopguard demo`: real loops under the guard, with no key and no network."""
