"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import os
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eqsat_fusion.errors import Error

PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    """The file's text, without a byte-order mark and with plain newlines."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise Error(f"{path}: cannot read it ({error.strerror}); check the path") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise Error(f"{path}: this is not valid TOML: {error}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block succeeds, and vanishes otherwise."""
    target = Path(path)
    temporary = target.parent / f".{secrets.token_hex(4)}.{target.name}"
    try:
        yield temporary
        temporary.replace(target)
    except OSError as error:
        raise Error(f"{path}: cannot write it ({error.strerror}); choose another path") from None
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")
