"""Regions of linear ops in index notation, and the search among their equal forms."""
