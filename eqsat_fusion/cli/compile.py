"""`eqsat-fusion compile`: write a model as native code, for `ef.load`."""

import argparse
import logging
import os

from eqsat_fusion.cli.options import add_model_arguments, optimized, print_result
from eqsat_fusion.cli.progress import showing_progress
from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.files import is_same_file
from eqsat_fusion.targets.cpu import checked_threads

log = logging.getLogger("eqsat_fusion")


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "write a model as native code for this kind of CPU"
    parser = subparsers.add_parser("compile", help=summary, description=summary)
    add_model_arguments(parser, hardware="cpu")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="for ef.load")
    parser.add_argument(
        "--threads", type=int, metavar="N", help="to schedule for; default: one for each core"
    )
    parser.set_defaults(run=run, inputs=None)


def run(arguments: argparse.Namespace) -> int:
    threads, path = checked_threads(arguments.threads), arguments.output
    import_extra("halide", "cpu")
    if is_same_file(path, arguments.model):
        raise Error(f"--output {path} would overwrite the model; choose another path")
    with showing_progress():
        job = optimized(arguments, "output")
        log.info("compiling")
        program = job.result.compile(threads)
        log.info("writing %s", path)
        program.save(path)
    sides = {"inputs": program.inputs, "outputs": program.outputs}
    data = {
        side: {
            name: {"shape": x.shape, "dtype": x.dtype and x.dtype.name} for name, x in ports.items()
        }
        for side, ports in sides.items()
    }
    lines = [
        f"{side[:-1]:<8}{name}: {x}" for side, ports in sides.items() for name, x in ports.items()
    ]
    if program.fallbacks:
        lines.append(f"left to the reference: {', '.join(dict.fromkeys(program.fallbacks))}")
    size = os.path.getsize(path)
    lines.append(f"wrote {path}, {size:,} bytes")
    written = {"output": path, "bytes": size, "fallbacks": program.fallbacks}
    print_result(arguments, job, data | written, "\n".join(lines))
    return 0
