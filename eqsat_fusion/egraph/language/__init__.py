"""Reads rule files, and translates them for egglog."""
