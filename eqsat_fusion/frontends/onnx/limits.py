"""The stated limits on a model, each well above what real models bring."""

MAX_NODES = 500_000  # with subgraphs counted and local functions inlined
MAX_NESTING = 24  # subgraphs within subgraphs, and functions that call functions
MAX_RANK = 32
MAX_FOLDED_ELEMENTS = 1 << 28  # a constant that would grow past this stays a computation
MAX_PROTO_BYTES = (1 << 31) - 1  # protobuf's own; larger models keep their weights in a second file
OLDEST_OPSET = 7

NOMINAL_LEADING = 1
ASSUMED_TRIPS = 16  # of a loop whose trip count is known only when it runs
