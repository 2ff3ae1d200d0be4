"""Learns when an agent's run is no longer worth going on with, at a promised rate of false stops."""
