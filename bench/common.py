"""What every benchmark shares: its arguments, the models, tables, and publishing."""

import argparse
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from eqsat_fusion.files import read_text, write_text

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"
TRANSFORMERS = (
    "minilm", "bert", "gpt2", "t5_encoder", "smollm2", "vit", "whisper_encoder",
    "gpt2_dynamo", "smollm2_dynamo",
)  # fmt: skip


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--models", type=Path, default=ROOT / "models", help="the folder of bench/make_models.py"
    )
    result.add_argument("--only", nargs="+", metavar="NAME", help="just these models")
    return result


def arguments(description: str | None) -> argparse.Namespace:
    return parser(description).parse_args()


def model_paths(options: argparse.Namespace) -> dict[str, Path]:
    paths = {path.stem: path for path in sorted(options.models.glob("*.onnx"))}
    if not paths:
        raise SystemExit(f"no models in {options.models}; write them with bench/make_models.py")
    return {name: paths[name] for name in options.only or paths}


def deployed_path(options: argparse.Namespace, name: str) -> Path:
    path = options.models / "deployed" / f"{name}.onnx"
    if not path.exists():
        raise SystemExit(f"there is no {path}; write it with bench/make_deployed.py")
    return path


def in_new_process(function: Callable[..., Any], *given: Any) -> Any:
    """So that its time and its peak memory owe nothing to earlier runs."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *given).result()


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def machine() -> str:
    cores = os.cpu_count()
    return f"{cores} {platform.machine()} cores, Python {platform.python_version()}"


def report(name: str, parts: Sequence[str], options: argparse.Namespace) -> None:
    """A run of only some models is printed, and leaves the page as it is."""
    markdown = "\n\n".join(parts)
    if options.only:
        print(markdown)
    else:
        publish(name, markdown)


def publish(name: str, markdown: str, path: Path = PAGE) -> None:
    """Print a benchmark's section, and put it between its markers in the benchmarks page."""
    print(markdown)
    footer = f"`python -m bench.{name}`, on {machine()}."
    block = f"<!-- {name} -->\n{markdown.strip()}\n\n{footer}\n<!-- /{name} -->"
    page = read_text(path)
    page, found = re.subn(f"<!-- {name} -->.*<!-- /{name} -->", lambda _: block, page, flags=re.S)
    write_text(path, page if found else f"{page}\n{block}\n")
