"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import os
import shutil
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from eqsat_fusion.errors import Error

PathLike = str | os.PathLike[str]
Sources = Mapping[Path, str]  # the files that a run reads, each with what it is to the user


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


def is_same_file(one: PathLike, other: PathLike) -> bool:
    """Whether both paths lead to one regular file, by any link."""
    return os.path.isfile(one) and os.path.isfile(other) and os.path.samefile(one, other)


def require_unread(path: PathLike, sources: Sources) -> None:
    for source, what in sources.items():
        if is_same_file(path, source):
            raise Error(f"{path} would overwrite {what}; choose another path")


def is_stream(path: PathLike) -> bool:
    """Whether it is a pipe or a device, which is written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A draft that becomes `path` if the block succeeds, and vanishes otherwise.

    It has the same name, in a private folder of its own.
    """
    if os.path.isdir(path) or not os.path.basename(path):
        raise Error(f"{path}: this is a folder; give the name of a file")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise Error(f"{path}: it is read-only; make it writable, or choose another path")
    beside = None if is_stream(path) else os.path.dirname(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(prefix=".eqsat-fusion-", dir=beside) as folder:
            draft = Path(folder, Path(path).name)
            yield draft
            _put_in_place(draft, path)
    except OSError as error:
        raise Error(f"{path}: cannot write it ({error.strerror}); choose another path") from None


def _put_in_place(draft: Path, path: PathLike) -> None:
    with draft.open("r+b") as content:
        if is_stream(path):
            with open(path, "wb") as stream:
                shutil.copyfileobj(content, stream)
            return
        os.fsync(content.fileno())  # or a crash could leave the new name on an empty file
    copy_permissions(path, draft)
    draft.replace(os.path.realpath(path))


def copy_permissions(old: PathLike, new: Path) -> None:
    """The mode and, where that is allowed, the owner of `old`, if there is such a file."""
    if not os.path.isfile(old):
        return
    status = os.stat(old)
    if hasattr(os, "chown"):
        for owner in (-1, status.st_uid):  # anyone may choose among their own groups
            with suppress(OSError):
                os.chown(new, owner, status.st_gid)
    shutil.copymode(old, new)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")
