"""Image pipelines."""

import numpy as np

from eqsat_fusion import ops
from eqsat_fusion.examples.builder import Builder

HEIGHT, WIDTH = 1024, 1024


def blur_threshold(g: Builder) -> None:
    """A 3×3 Gaussian in integers, with clamped edges, and then a threshold."""
    image = g.input("image", (HEIGHT, WIDTH), "uint8")
    padded = ops.pad(image, [(1, 1), (1, 1)], "edge").astype("int32")
    across = (padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]).named("across")
    total = across[:-2] + 2 * across[1:-1] + across[2:]
    blurred = ops.div(total + 8, 16).astype("uint8").named("blurred")
    g.output("y", (blurred > 127).astype("uint8") * 255)


def scale_offset_clamp(g: Builder) -> None:
    g.output("y", ops.clip(g.input("image", (3, HEIGHT, WIDTH)) * 1.2 + 0.1, 0, 1))


def separable_blur(g: Builder) -> None:
    """A 15×15 Gaussian, as a pass along the rows and one along the columns."""
    taps = np.exp(-(np.arange(-7, 8, dtype="f") ** 2) / 18)
    taps /= taps.sum()
    image = g.input("image", (1, 1, HEIGHT // 2, WIDTH // 2))
    across = ops.conv(image, taps.reshape(1, 1, 1, 15), padding=(0, 7)).named("across")
    g.output("y", ops.conv(across, taps.reshape(1, 1, 15, 1), padding=(7, 0)))


EXAMPLES = (blur_threshold, scale_offset_clamp, separable_blur)
