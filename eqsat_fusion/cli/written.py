"""The written file beside the input: nodes by op, opset, size and latency."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import ModelProto

from eqsat_fusion.api.summary import compared, table
from eqsat_fusion.check.peer import optimized_onnxruntime
from eqsat_fusion.check.timing import latencies
from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.file import wire
from eqsat_fusion.frontends.onnx.file.model import TEXT_SUFFIXES, Model, read_model
from eqsat_fusion.frontends.onnx.protos import STANDARD_DOMAINS, stored_tensors
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.targets.cpu import checked_threads
from eqsat_fusion.targets.onnx.write.model import to_model

TIMING_SECONDS = 2.0


@dataclass(frozen=True)
class Contents:
    ops: Counter[str]  # of the main graph
    opset: int
    bytes: int  # with the files of its weights

    @classmethod
    def of_input(cls, model: Model) -> "Contents":
        if isinstance(model.content, Graph):
            proto = to_model(model.content)
            return cls._of(proto, proto.ByteSize())
        files = {file.resolve() for file in model.sources if file.is_file()}
        return cls._of(model.content, sum(file.stat().st_size for file in files))

    @classmethod
    def of_output(cls, path: Path) -> "Contents":
        if path.suffix.lower() in TEXT_SUFFIXES:
            return cls.of_input(read_model(path))
        with path.open("rb") as file:
            message, _ = wire.read_detached(file, path.stat().st_size, reads_data=False)
        proto = ModelProto.FromString(bytes(message))
        entries = (entry for t in stored_tensors(proto.graph) for entry in t.external_data)
        files = {path, *(path.parent / e.value for e in entries if e.key == "location")}
        return cls._of(proto, sum(file.stat().st_size for file in files))

    @classmethod
    def _of(cls, proto: ModelProto, size: int) -> "Contents":
        ops = Counter(
            node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
            for node in proto.graph.node
        )
        opsets = (entry.version for entry in proto.opset_import if entry.domain in STANDARD_DOMAINS)
        return cls(ops, max(opsets, default=0), size)

    def as_data(self) -> dict[str, Any]:
        ops = dict(self.ops.most_common())
        return {"nodes": self.ops.total(), "opset": self.opset, "bytes": self.bytes, "ops": ops}


@dataclass(frozen=True)
class Timing:
    threads: int
    seconds: dict[str, float]  # the medians of "input" and "written"
    problem: str = ""  # why there are none

    @classmethod
    def of(
        cls, model: Model, path: Path, inputs: Mapping[str, Any], sizes: Mapping[str, int]
    ) -> "Timing":
        threads, runners = checked_threads(None), {}
        for name, each in (("input", model), ("written", path)):
            try:
                runners[name] = optimized_onnxruntime(each, sizes, threads)
                runners[name](inputs)
            except Error as error:
                return cls(threads, {}, f"the {name} model is not timed: {error}")
        return cls(threads, latencies(runners, inputs, TIMING_SECONDS))


def as_text(title: str, before: Contents, after: Contents, timing: Timing | None) -> str:
    ops = sorted(before.ops | after.ops, key=lambda op: (after.ops[op] - before.ops[op], op))
    changed = [op for op in ops if before.ops[op] != after.ops[op]]
    rows = [compared("nodes", before.ops.total(), after.ops.total())]
    rows += [(f"  {op}", f"{before.ops[op]:,}", f"{after.ops[op]:,}", "") for op in changed]
    rows += [(f"  {op}", *[f"{after.ops[op]:,}"] * 2, "") for op in ops if op not in changed]
    rows.append(("opset", str(before.opset), str(after.opset), ""))
    rows.append(compared("bytes", before.bytes, after.bytes))
    if timing is None:
        return table(title, rows)
    if timing.problem:
        return f"{table(title, rows)}\nlatency: {timing.problem}"
    old, new = (1e3 * seconds for seconds in timing.seconds.values())
    rows.append(("latency, ms", f"{old:,.3f}", f"{new:,.3f}", f"{new / old:.2f}"))
    threads = f"{timing.threads} thread{'s' * (timing.threads > 1)}"
    method = f"the median under ONNX Runtime, with its optimisations on and {threads}"
    return f"{table(title, rows)}\nlatency: {method}"
