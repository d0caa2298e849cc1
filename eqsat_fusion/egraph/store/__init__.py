"""The terms that saturation has made, with their types, data and reasons."""
