"""Models from other tools, read into graphs."""
