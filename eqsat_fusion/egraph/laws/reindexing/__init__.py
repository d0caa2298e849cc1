"""Law 4: selecting and repeating commute with any op, along the axes that it passes through."""
