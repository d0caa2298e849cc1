"""Runs every benchmark, and so regenerates docs/benchmarks.md and the manual's pictures."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from bench.common import ROOT, parser

ON_MODELS = (
    "algebra", "deployed", "models", "speed", "extractors", "saturation", "latency", "peers",
    "exports", "accuracy", "simulator", "cpu", "serving", "deployed_cpu", "sweep", "faults",
    "machines", "generation", "decoder_step",
)  # fmt: skip
ON_THEIR_OWN = (
    "spellings", "laws", "calibration", "opsets", "conformance", "fuzz", "systolic", "matmuls",
    "attention", "cpu_fuzz", "weightless", "picture",
)  # fmt: skip


def write_models(folder: Path) -> None:
    """In an environment of their own, which keeps PyTorch out of the project's."""
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(scratch, with_pip=True)
        python, bench = Path(scratch, "bin", "python"), ROOT / "bench"
        subprocess.run(
            [python, "-m", "pip", "install", "-r", bench / "make_models.txt"], check=True
        )
        subprocess.run([python, bench / "make_models.py", folder], check=True)
        subprocess.run([python, bench / "make_rewritable.py", folder / "rewritable"], check=True)
        subprocess.run(
            [python, bench / "make_deployed.py", folder, folder / "deployed"], check=True
        )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--gym", type=Path, metavar="FOLDER", help="extraction-gym's e-graphs")
    arguments.add_argument("--rtl", type=Path, metavar="FOLDER", help="cycles measured on RTL")
    arguments.add_argument("--kokoro", type=Path, metavar="FILE", help="that model's ONNX file")
    arguments.add_argument("--inductor", action="store_true", help="with torch and transformers")
    options = arguments.parse_args()
    if not any(options.models.glob("*.onnx")):
        write_models(options.models)
    models = ["--models", options.models.absolute()]
    models += ["--only", *options.only] if options.only else []
    jobs = [[name, *models] for name in ON_MODELS] + [[name] for name in ON_THEIR_OWN]
    jobs += [["gym", "--gym", options.gym.absolute()]] if options.gym else []
    jobs += [["rtl", "--rtl", options.rtl.absolute()]] if options.rtl else []
    jobs += [["speech", "--kokoro", options.kokoro.absolute()]] if options.kokoro else []
    jobs += [["inductor"]] if options.inductor else []
    failed = []
    for name, *flags in jobs:
        print(f"== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"bench.{name}", *flags], cwd=ROOT).returncode:
            failed.append(name)
    if failed:
        raise SystemExit(f"these failed, and keep their old figures: {', '.join(failed)}")


if __name__ == "__main__":
    main()
