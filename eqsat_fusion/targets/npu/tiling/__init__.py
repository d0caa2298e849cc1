"""Chooses a kernel's loop nest and tile sizes, and predicts its cycles."""
