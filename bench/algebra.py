"""What the laws buy, beside onnxslim and beside an expert who rewrites by hand."""

import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

import eqsat_fusion as ef
from bench.common import arguments, publish, table
from bench.latency import RUNTIMES, least_seconds, slimmed
from bench.programs import PROGRAMS
from eqsat_fusion.check.samples import sample_inputs
from tests import runtimes

MACHINES = ("npu", "gemmini")
METHOD = """## The algebra on the clock

Four real architectures (`bench/make_rewritable.py`) and ten small programs (`bench/programs.py`),
each with a twin that an expert rewrote by hand. All figures are speed-ups, on one thread.

- Under a runtime, a cell is the input's time over that of our output / of onnxslim {slim}'s /
  of the twin, timed as
  in [the speed of the ONNX output](#speed-of-the-onnx-output).
- Native code and the simulator have no peer, so there the base is our own plan with
  `without=["laws"]`, and a cell is the gain with the laws / that of the twin's plan without them.

Every output, native result and simulated result is first compared with ONNX Runtime's values."""


def _require_equal(got: np.ndarray, wanted: np.ndarray, what: str) -> None:
    if got.shape != wanted.shape or np.abs(got - wanted).max() > 1e-3 * np.abs(wanted).max():
        raise SystemExit(f"{what} gives wrong values")


def _gains(base: float, *others: float) -> str:
    return " / ".join(f"{base / each:.2f}" for each in others)


def cells(plain: Path, by_hand: Path, folder: Path) -> Iterator[str]:
    feed = sample_inputs(plain)
    wanted = runtimes.onnxruntime(plain)(feed)[0]
    ours, slim = folder / "ours.onnx", folder / "slim.onnx"
    ef.optimize(plain).save_onnx(ours)
    slimmed(plain, slim)
    for name, load in RUNTIMES.items():
        runs = [load(file) for file in (plain, ours, slim, by_hand)]
        _require_equal(runs[1](feed)[0], wanted, f"the output of {plain.stem} under {name}")
        yield _gains(*least_seconds(runs, feed))
    variants = ((plain, ["laws"]), (plain, []), (by_hand, ["laws"]))
    runs = [ef.optimize(path, "cpu", without=left_out).compile(1) for path, left_out in variants]
    _require_equal(next(iter(runs[1](feed).values())), wanted, f"native {plain.stem}")
    yield _gains(*least_seconds(runs, feed))
    saturated = [ef.saturate(path, without=left_out, time_limit=60) for path, left_out in variants]
    for machine in MACHINES:
        results = [each.extract(machine, time_limit=60) for each in saturated]
        yield _gains(*(result.simulate().cycles for result in results))
    simulated = saturated[1].extract().simulate(feed).outputs
    _require_equal(next(iter(simulated.values())), wanted, f"simulated {plain.stem}")


def main() -> None:
    options, rows = arguments(__doc__), []
    models = options.models / "rewritable"
    pairs = [(path, models / "by_hand" / path.name) for path in sorted(models.glob("*.onnx"))]
    if not pairs:
        raise SystemExit(f"no models in {models}; write them with bench/make_rewritable.py")
    with tempfile.TemporaryDirectory() as folder:
        for program in PROGRAMS:
            pairs.append(
                tuple(Path(folder, program.__name__ + end) for end in (".onnx", "_2.onnx"))
            )
            for model, path in zip(program(), pairs[-1], strict=True):
                onnx.save(model, path)
        for plain, by_hand in pairs:
            if not options.only or plain.stem in options.only:
                rows.append([plain.stem, *cells(plain, by_hand, Path(folder))])
                print(*rows[-1], sep=" | ", flush=True)
    header = ("model", *RUNTIMES, "native code", *(f"simulated `{name}`" for name in MACHINES))
    publish("algebra", f"{METHOD.format(slim=version('onnxslim'))}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
