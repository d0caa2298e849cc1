"""What the verifier raises."""


class Fault(Exception):
    """What is wrong, and at which uOp if at any one."""

    index: int | None = None
