"""A model under check, and the edited copies of it that a check runs."""

import copy
import tempfile
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import onnx
from onnx import ModelProto, NodeProto, TensorProto

from eqsat_fusion.frontends.onnx.file.model import TEXT_SUFFIXES, Model, read_model
from eqsat_fusion.frontends.onnx.importer.opaque import RANDOM_OPS
from eqsat_fusion.frontends.onnx.protos import nested_nodes, stored_tensors
from eqsat_fusion.frontends.onnx.runtimes import RUNTIMES, Runnable, Session
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.targets.onnx.write.model import to_model

Edit: TypeAlias = Callable[[ModelProto], None]

_EXTERNAL_BYTES = 1 << 14
_ALIGNMENT = 1 << 12


def runnable(model: Model | Runnable) -> Runnable:
    if isinstance(model, Path) and model.suffix.lower() in TEXT_SUFFIXES:
        model = read_model(model)
    if not isinstance(model, Model):
        return model
    if isinstance(model.content, Graph):
        return to_model(model.content)
    return model.original or model.path or model.content


def draws(model: ModelProto) -> list[NodeProto]:
    """The random nodes. Dropout is one only when it is given a training mode."""
    nodes = (n for n in nested_nodes(model.graph.node) if n.op_type in RANDOM_OPS and not n.domain)
    return [node for node in nodes if node.op_type != "Dropout" or any(node.input[2:])]


def _forget_size_names(model: ModelProto) -> None:
    """ONNX Runtime shares buffers by these names, and an edit changes which ones it shares."""
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")


class Subject:
    """Runs a model as it is, or makes a copy with edits. Copies are files in `folder`.

    With `seeds`, which go by node name, each run starts again, so that all models draw alike.
    """

    def __init__(
        self,
        source: Model | Runnable,
        folder: Path,
        seeds: Mapping[str, int] | None = None,
        runtimes: tuple[str, ...] = tuple(RUNTIMES),
    ) -> None:
        self._source, self._folder, self._seeds = source, folder, seeds
        self._session: Session | None = None
        self._copies: dict[Callable[[TensorProto], None] | None, ModelProto] = {}
        self.runtimes, self.runtime = runtimes, ""
        self._is_seeded = False

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if self._session is None or self._seeds is not None:
            self.close()
            self._session = Session(self._runnable, self.runtimes)
        outputs = self._session.run(inputs)
        self.runtime = self._session.runtime
        return outputs

    def keep_to(self, runtime: str) -> None:
        """Runtimes differ, so all that is compared must come from one."""
        if self.runtime != runtime or runtime != self.runtimes[0]:
            self.close()
        self.runtimes, self.runtime = (runtime,), runtime

    def close(self) -> None:
        """Free the runtime's memory until the next run."""
        self._session = None

    @cached_property
    def _runnable(self) -> Runnable:
        # Where links lead to external data, a runtime may refuse it or look in the wrong folder.
        files = list(self._source.sources) if isinstance(self._source, Model) else []
        is_linked = len(files) > 1 and any(file.is_symlink() for file in files)
        if is_linked or (self._seeds is not None and not self._is_seeded):
            return self.edited()._runnable
        return runnable(self._source)

    @cached_property
    def model(self) -> Model:
        source = self._source
        is_built = isinstance(source, Model) and isinstance(source.content, Graph)
        return read_model(runnable(source) if is_built else source)

    @property
    def proto(self) -> ModelProto:
        """The nodes, with functions inlined. It may lack the data of its weights."""
        assert isinstance(self.model.content, ModelProto)
        return self.model.content

    def edited(
        self, *edits: Edit, convert: Callable[[TensorProto], None] | None = None
    ) -> "Subject":
        """A copy. `convert` changes each stored tensor in place."""
        if convert not in self._copies:
            self._copies[convert] = self._without_weights(convert)
        proto = copy.deepcopy(self._copies[convert])
        for edit in (self._seed, _forget_size_names, *edits):
            edit(proto)
        with self._new_file(".onnx") as file:
            file.write(proto.SerializeToString())
        subject = Subject(Path(file.name), self._folder, self._seeds, self.runtimes)
        subject._is_seeded = True
        return subject

    def _seed(self, proto: ModelProto) -> None:
        for node in draws(proto):
            if all(attribute.name != "seed" for attribute in node.attribute):
                seed = (self._seeds or {}).get(node.name, 0)
                number = seed if node.op_type == "Dropout" else float(seed)
                node.attribute.append(onnx.helper.make_attribute("seed", number))

    def _without_weights(self, convert: Callable[[TensorProto], None] | None) -> ModelProto:
        """The weights go to one file, which all copies share and a runtime maps."""
        proto, weights = copy.deepcopy(self.proto), self.model.weights
        main = len(proto.graph.initializer)  # these come first
        with self._new_file(".data") as file:
            for place, tensor in enumerate(stored_tensors(proto.graph)):
                whole = copy.deepcopy(weights.stored(tensor).whole())
                if convert is not None:
                    convert(whole)
                if place < main and len(data := whole.raw_data) >= _EXTERNAL_BYTES:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    onnx.external_data_helper.set_external_data(
                        whole, Path(file.name).name, file.tell(), len(data)
                    )
                    whole.ClearField("raw_data")
                    file.write(data)
                tensor.CopyFrom(whole)
        return proto

    def _new_file(self, suffix: str) -> BinaryIO:
        return tempfile.NamedTemporaryFile("wb", suffix=suffix, dir=self._folder, delete=False)  # type: ignore[return-value]
