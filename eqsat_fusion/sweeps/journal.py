"""What lets a sweep resume: a line for each finished point, and the saturations still needed."""

from __future__ import annotations

import hashlib
import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

from eqsat_fusion.errors import Error
from eqsat_fusion.files import read_text, replacing
from eqsat_fusion.sweeps.table import FORMAT_VERSION
from eqsat_fusion.sweeps.tasks import Figures


class Journal:
    """Without a folder, it only remembers."""

    def __init__(self, folder: Path | None) -> None:
        self.figures: dict[str, Figures] = {}
        self._path = folder and folder.absolute() / "points.jsonl"
        if self._path is not None:
            self._append("")
            self._read(self._path)

    def record(self, key: str, figures: Figures) -> None:
        self.figures[key] = figures
        # The newline comes first, to end a line that a crash cut short.
        self._append("\n" + json.dumps({"format": FORMAT_VERSION, "key": key, "figures": figures}))

    def saved_saturation(self, key: str) -> bytes | None:
        if self._path is not None:
            with suppress(OSError, zlib.error):
                packed = self._saturation_path(key).read_bytes()
                zlib.decompress(packed)  # checks that it is whole
                return packed
        return None

    def save_saturation(self, key: str, packed: bytes) -> None:
        """If the cache cannot be written, a resumed sweep saturates again."""
        if self._path is not None:
            with suppress(OSError, Error):
                self._saturation_path(key).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with replacing(self._saturation_path(key)) as temporary:
                    temporary.write_bytes(packed)

    def drop_saturation(self, key: str) -> None:
        if self._path is not None:
            with suppress(OSError):
                self._saturation_path(key).unlink()

    def _saturation_path(self, key: str) -> Path:
        # Loading a pickle runs code, so none is kept with the results, which people pass around.
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name = hashlib.sha256(os.fsencode(f"{self._path} {key}")).hexdigest()[:24]
        return Path(cache, "eqsat-fusion", "sweeps", name)

    def _append(self, text: str) -> None:
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                file.write(text.encode())
                os.fsync(file.fileno())
        except OSError as error:
            raise Error(
                f"{self._path}: cannot write it ({error.strerror}); choose another folder"
            ) from None

    def _read(self, path: Path) -> None:
        for number, line in enumerate(read_text(path).split("\n"), 1):
            try:
                entry = json.loads(line)
            except ValueError:
                continue  # blank, or cut short: that point runs again
            match entry:
                case {"format": version} if version != FORMAT_VERSION:
                    raise Error(
                        f"{path}:{number}: its format is {version!r}, and this release reads "
                        f"{FORMAT_VERSION}; upgrade eqsat-fusion, or choose another folder"
                    )
                case {"key": str(key), "figures": {"status": "ok" | "failed"}}:
                    self.figures[key] = entry["figures"]
                case _:
                    raise Error(f"{path}:{number}: this is no point of a sweep; delete the line")
