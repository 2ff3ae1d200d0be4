"""Loops and quotas shared between processes through Redis or Valkey.

The server holds each tree as one value. A process changes its own copy at once, and saves it by compare-and-set. If
another process has saved first, it loads that value and applies its waiting facts again. Quotas are counters.
"""
