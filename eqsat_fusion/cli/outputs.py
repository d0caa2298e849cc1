"""Checks, before the work, that a command's outputs can be written and will destroy nothing."""

import argparse
import os
from pathlib import Path

from eqsat_fusion.errors import Error
from eqsat_fusion.files import Sources, is_same_file, require_unread
from eqsat_fusion.targets.npu.listing.weights import weights_path
from eqsat_fusion.targets.onnx.write.saving import data_path


def check_outputs(arguments: argparse.Namespace, sources: Sources, *flags: str) -> None:
    """`sources` are the model's files. Only --output may replace the model itself."""
    options = {
        "the hardware file": [arguments.hardware],
        "a rule file": arguments.rules,
        "the file of inputs": [getattr(arguments, "inputs", None)],
    }
    read = {Path(path): what for what, paths in options.items() for path in paths if path}
    taken: dict[str, str] = {}
    for flag in flags:
        if not (path := getattr(arguments, flag)):
            continue
        if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
            raise Error(f"--{flag} {path}: its folder does not exist; create it first")
        beside = {"output": [data_path(path, sources)], "uops": [weights_path(path)]}
        for file in (path, *beside.get(flag, ())):
            is_in_place = flag == "output" and is_same_file(file, arguments.model)
            try:
                require_unread(file, read if is_in_place else {**read, **sources})
            except Error as error:
                raise Error(f"--{flag} {error}") from None
            other = taken.setdefault(os.path.realpath(file), flag)
            if other != flag and (os.path.isfile(file) or not os.path.exists(file)):
                raise Error(f"--{other} and --{flag} both write {file}; give each its own file")
