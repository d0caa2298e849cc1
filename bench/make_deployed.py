"""Write models in the forms in which they are deployed: quantised, half precision, with a cache.

Usage: python bench/make_deployed.py MODELS_DIR OUT_DIR [NAME ...]

MODELS_DIR holds the output of make_models.py, whose environment this needs.
The decoder has the published weights of HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import argparse
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import Tensor, nn

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class WithCache(nn.Module):
    """A causal language model whose keys and values are plain inputs and outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> list[Tensor]:
        cache = hf.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        out = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return [out.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))]


def export_decoder(repository: str, path: Path) -> None:
    """One graph for the prompt and for each later token, with Optimum's names."""
    model = hf.AutoModelForCausalLM.from_pretrained(
        repository, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    slots = [f"{i}.{kind}" for i in range(config.num_hidden_layers) for kind in ("key", "value")]
    new = {0: "batch_size", 1: "sequence_length"}
    total = "past_sequence_length + sequence_length"
    inputs = {"input_ids": new, "attention_mask": {0: "batch_size", 1: total}, "position_ids": new}
    inputs |= {f"past_key_values.{s}": {0: "batch_size", 2: "past_sequence_length"} for s in slots}
    outputs = {"logits": new} | {f"present.{s}": {0: "batch_size", 2: total} for s in slots}
    example = (
        torch.randint(1000, (2, 5)), torch.ones(2, 12, dtype=torch.long),
        torch.arange(7, 12).expand(2, 5), *(torch.randn(2, heads, 7, width) for _ in slots),
    )  # fmt: skip
    torch.onnx.export(
        WithCache(model).eval(), example, path, dynamo=False, opset_version=14,
        input_names=list(inputs), output_names=list(outputs), dynamic_axes=inputs | outputs,
    )  # fmt: skip


class Noise(quantization.CalibrationDataReader):
    """Seeded images for calibration."""

    def __init__(self) -> None:
        self.images = iter(np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), "float32"))

    def get_next(self) -> dict[str, np.ndarray] | None:
        image = next(self.images, None)
        return None if image is None else {"pixel_values": image}


def static_int8(source: Path, path: Path) -> None:
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path, path, Noise(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def four_bit(source: Path, path: Path) -> None:
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def half(source: Path, path: Path) -> None:
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


WRITERS: dict[str, Callable[[Path, Path], object]] = {
    "minilm_int8": lambda _, path: shutil.copyfile(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), path
    ),
    "minilm_fp16": lambda models, path: half(models / "minilm.onnx", path),
    "resnet50_qdq": lambda models, path: static_int8(models / "resnet50.onnx", path),
    "mobilenetv2_qdq": lambda models, path: static_int8(models / "mobilenetv2.onnx", path),
    "smollm2_kv": lambda _, path: export_decoder(DECODER, path),
    "smollm2_kv_q4": lambda _, path: four_bit(path.with_stem("smollm2_kv"), path),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(WRITERS), help=" ".join(WRITERS))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        start = time.perf_counter()
        WRITERS[name](args.models, args.out / f"{name}.onnx")
        print(f"wrote {name} in {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
