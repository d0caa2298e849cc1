"""Kokoro, whose lengths depend on its data, in native code against ONNX Runtime."""

import argparse
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import eqsat_fusion as ef
from bench.common import publish, table
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.peer import optimized_onnxruntime
from eqsat_fusion.check.timing import latencies

TOKENS, RATE, WINDOW = (16, 40), 24_000, 1024
METHOD = """## Kokoro

One program for `onnx/model.onnx` of onnx-community/Kokoro-82M-v1.0-ONNX, with `time_limit=60`, on
seeded random tokens and a random style. Python runs {fallbacks}; every Conv is compiled. The ratio
is the median time of ONNX Runtime {ort}, with all its optimisations, over ours.

The model takes the phase of its own rounding errors, so no two implementations give one waveform.
The distance is that of the magnitudes of the short-time spectra from those of ONNX Runtime with its
optimisations off, as a share of these: ours / its own with them on."""


def spectra(outputs: dict[str, np.ndarray]) -> np.ndarray:
    frames = sliding_window_view(outputs["waveform"][0], WINDOW)[:: WINDOW // 4]
    return np.abs(np.fft.rfft(frames * np.hanning(WINDOW)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kokoro", type=Path, required=True, metavar="FILE")
    model, numbers, rows = parser.parse_args().kokoro, np.random.default_rng(0), []
    result = ef.optimize(model, hardware="cpu", time_limit=60)
    programs = {threads: result.compile(threads) for threads in (1, 2)}
    for count in TOKENS:
        inputs = {
            "input_ids": np.pad(numbers.integers(43, 150, count - 2), 1)[None],
            "style": numbers.standard_normal((1, 256), np.float32) / 10,
            "speed": np.ones(1, np.float32),
        }
        expected = reference_outputs(model, inputs)
        wanted, audio = spectra(expected), f"{expected['waveform'].size / RATE:.1f}"
        for threads, program in programs.items():
            runners = {"ours": program, "peer": optimized_onnxruntime(model, {}, threads)}
            apart = (np.linalg.norm(spectra(run(inputs)) - wanted) for run in runners.values())
            distances = " / ".join(f"{each / np.linalg.norm(wanted):.3f}" for each in apart)
            ours, peer = latencies(runners, inputs, 0).values()
            rows.append([count, audio, threads, f"{ours:.2f}", f"{peer / ours:.2f}", distances])
    fallbacks = " and ".join(programs[1].fallbacks)
    header = "tokens", "audio, s", "threads", "ours, s", "ONNX Runtime", "distance"
    method = METHOD.format(fallbacks=fallbacks, ort=version("onnxruntime"))
    publish("speech", f"{method}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
