"""Object code on disk, by a digest of all that it depends on. Processes may share the folder."""

import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from eqsat_fusion.errors import Error
from eqsat_fusion.files import replacing

FOLDER_VARIABLE = "EQSAT_FUSION_CACHE"  # empty for no cache
MOST_ENTRIES = 20_000  # of about 20 kB each
SUFFIX = ".kernel"
_PACKAGE = Path(__file__).parents[3]


@functools.cache
def _generator() -> bytes:
    """Another code generator never finds this one's entries, so they need no format version."""
    folders = ("kernel", "ir", "targets/cpu")
    files = sorted(path for each in folders for path in (_PACKAGE / each).rglob("*.py"))
    parts = [importlib.metadata.version("halide").encode(), *map(Path.read_bytes, files)]
    return hashlib.sha256(b"".join(parts)).digest()


def digest(description: str) -> str:
    return hashlib.sha256(_generator() + description.encode()).hexdigest()[:32]


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """A missing or damaged entry is made anew. A folder that cannot be written is done without."""
    folder = os.environ.get(FOLDER_VARIABLE, platformdirs.user_cache_dir("eqsat-fusion"))
    if not folder:
        return make()
    path = Path(folder, key + SUFFIX)
    with suppress(OSError):
        entry = path.read_bytes()
        if entry == _sealed(key, code := entry[hashlib.sha256().digest_size :]):
            return code
    code = make()
    with suppress(OSError, Error):
        _prepare(path.parent)
        with replacing(path) as draft:
            draft.write_bytes(_sealed(key, code))
    return code


def _sealed(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest() + code


@functools.cache
def _prepare(folder: Path) -> None:
    """Once a process. The entries are code, so only their owner may write them."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    entries = list(folder.glob("*" + SUFFIX))
    if len(entries) > MOST_ENTRIES:
        for path in sorted(entries, key=os.path.getmtime)[: -MOST_ENTRIES // 2]:
            path.unlink(missing_ok=True)
