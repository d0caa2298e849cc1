"""Reads PyTorch's models through its own ONNX exporter. Only the submodules import torch."""

import sys
from typing import Any

from eqsat_fusion.errors import Error, import_extra


def exported(source: Any, inputs: Any) -> Any:
    """A module or an ExportedProgram as a model. Any other source is returned as it is."""
    torch = sys.modules.get("torch")  # whoever holds a module has imported it
    if torch is None or not isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        if inputs is not None:
            raise Error(
                f"inputs= is for a torch.nn.Module, not a {type(source).__name__}; "
                "bind sizes with dims= or shapes="
            )
        return source
    import_extra("onnxscript", "torch")
    from eqsat_fusion.frontends.torch import exporter

    if isinstance(source, torch.nn.Module):
        source = exporter.captured(source, inputs)
    elif inputs is not None:
        raise Error("an ExportedProgram has its inputs already; bind its sizes with shapes=")
    return exporter.translated(source).model
