"""Programs as text files."""
