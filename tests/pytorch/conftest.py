import importlib.util

# PyTorch is an extra, and a large one.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]
