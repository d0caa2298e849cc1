"""Exports each real model with its sizes left symbolic, and checks the file."""

import tempfile
from pathlib import Path

import onnx

import eqsat_fusion as ef
from bench.common import arguments, model_paths, publish, table
from eqsat_fusion.check import check_export
from eqsat_fusion.frontends.onnx.file.model import read_model
from eqsat_fusion.fusion.plan import Role
from eqsat_fusion.targets.onnx.write.launches import count_launches

METHOD = """## Exported models

Each model is exported with its dimensions left symbolic. The file must pass `onnx.checker` with
shape inference, and `--check`. The last column is the share of the simulated launches, at the
nominal sizes, that run on the accelerator and not as opaque ops on the host."""


def main() -> None:
    rows = []
    for name, path in model_paths(arguments(__doc__)).items():
        result = ef.optimize(path)
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "model.onnx")
            result.save_onnx(target)
            onnx.checker.check_model(target, full_check=True)
            comparison = check_export(result.saturated.model, target)
            before, after = (read_model(each) for each in (result.saturated.model, target))
        # A loop is one launch on the host, and its body's kernels run on the accelerator.
        on_host = sum(kernel.role is Role.HOST for kernel in result.kernels)
        rows.append(
            [
                name,
                " → ".join(str(count_launches(m.content.graph.node)) for m in (before, after)),
                " → ".join(str(model.opsets[""]) for model in (before, after)),
                f"{'' if comparison.ok else 'FAILED: '}{comparison.message}".removeprefix(
                    "the largest difference is "
                ),
                f"{1 - on_host / result.simulate().launches:.1%}",
            ]
        )
        print(*rows[-1], sep=" | ", flush=True)
    header = ("model", "launches", "opset", "largest difference", "on the accelerator")
    publish("exports", f"{METHOD}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
