import importlib.util

# Halide has no wheel for some platforms.
collect_ignore_glob = [] if importlib.util.find_spec("halide") else ["*.py"]
