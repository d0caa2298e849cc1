"""The machine description and its presets."""

from eqsat_fusion.targets.npu.hardware.machine import Hardware

__all__ = ["Hardware"]
