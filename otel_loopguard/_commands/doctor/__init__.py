"""`loopguard doctor`: what the guard sees of a program or a recording, and how to make it see the rest."""
