"""A model file as it was given: parsed, checked, and with its weights left on disk."""
