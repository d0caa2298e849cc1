"""Tables of single layers, and their simulation."""
