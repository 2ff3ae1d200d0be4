"""Learns the stop rule of each loop from its recorded runs."""
