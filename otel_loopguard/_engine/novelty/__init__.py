"""Compares a call with the calls before it: what did it ask, and what did it learn?"""
