"""The machine description and its presets."""

from eqsat_fusion.hardware.machine import Hardware

__all__ = ["Hardware"]
