"""What an op computes, as loops: its description, bounds inference and a numpy interpreter."""
