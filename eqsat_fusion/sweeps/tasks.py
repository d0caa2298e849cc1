"""What runs in a worker. A failure comes back as data, so that it can be a row."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from eqsat_fusion import api
from eqsat_fusion.errors import Error
from eqsat_fusion.files import read_text
from eqsat_fusion.sweeps.methods import Method
from eqsat_fusion.sweeps.subjects import ModelChoice, RuleSet
from eqsat_fusion.sweeps.transport import pack, unpack
from eqsat_fusion.targets.npu.hardware import Hardware

Figures = dict[str, Any]
LONGEST_ERROR = 2000
COSTS = ("launches", "dram_bytes", "cycles")


@functools.cache
def versions() -> dict[str, str]:
    found = {"python_version": platform.python_version()}
    for package in ("eqsat-fusion", "egglog", "highspy", "onnx", "numpy"):
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # a checkout that is only on the path
            version = "unknown"
        found[f"{package.replace('-', '_')}_version"] = version
    # A checkout changes without a new version, and old figures must not pass for its own.
    sources = sorted(path.as_posix() for path in Path(__file__).parent.parent.rglob("*.py"))
    code = "".join(map(read_text, sources))
    return found | {"code_sha256": hashlib.sha256(code.encode()).hexdigest()}


def failure(error: Exception | str) -> Figures:
    is_expected = isinstance(error, Error | str)
    message = str(error) if is_expected else f"{type(error).__name__}: {error}"
    line = " ".join("".join(c if c.isprintable() else " " for c in message).split())
    return {"status": "failed", "error": line[:LONGEST_ERROR], **versions()}


def with_ops(
    definitions: Iterable[Callable[[], Any]], task: Callable[..., Any], *arguments: Any
) -> Any:
    """The task, once this process too has the ops of `ef.define_op`."""
    try:
        for define in definitions:
            define()
    except Error as error:
        return failure(error)
    return task(*arguments)


def saturation(model: ModelChoice, rule_set: RuleSet, time_limit: float) -> bytes | Figures:
    try:
        rules = rule_set.math, rule_set.rules, rule_set.without
        return pack(api.saturate(model.source, model.dims, model.shapes, *rules, time_limit))
    except Exception as error:
        return failure(error)


def extraction(packed: bytes, hardware: Hardware, method: Method, time_limit: float) -> Figures:
    try:
        saturated = unpack(packed)
        started = time.perf_counter()
        goal: dict[str, Any] = {"objective": method.objective, "cost": method.cost}
        result = saturated.extract(hardware, method.extractor, time_limit=time_limit, **goal)
        figures = _figures(result)
        if method.schedule is not None:
            simulation = result.simulate(schedule=method.schedule)
            figures["simulated_cycles"] = int(simulation.cycles)
            figures["simulated_dram_bytes"] = int(simulation.dram_bytes)
            figures["peak_sram_bytes"] = int(simulation.peak_sram_bytes)
            figures["utilization"] = float(simulation.utilization)
            figures["energy_pj"] = float(simulation.total.energy_pj)
            figures["bound"] = simulation.total.bound
        cycles = figures["cycles" if method.schedule is None else "simulated_cycles"]
        figures["latency_ms"] = cycles / hardware.clock_mhz / 1e3
    except Exception as error:
        return failure(error)
    return figures | {"point_seconds": round(time.perf_counter() - started, 6), **versions()}


def _figures(result: api.Result) -> Figures:
    saturated = result.saturated
    return {
        "status": "ok",
        **{name: int(getattr(result.cost, name)) for name in COSTS},
        **{f"baseline_{name}": int(getattr(result.baseline, name)) for name in COSTS},
        "predicted_energy_pj": float(result.cost.energy_pj),
        "gap": result.gap,
        "method": result.method,
        "stop_reason": saturated.stop_reason,
        "e_nodes": saturated.node_count,
        "nominal_sizes": saturated.nominal_sizes,
        "saturate_seconds": round(saturated.seconds["saturate"], 6),
        "extract_seconds": round(result.seconds["extract"], 6),
    }
