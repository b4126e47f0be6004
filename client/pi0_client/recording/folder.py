"""A recorder's files: their names, who may read them, and deleting the oldest."""

import contextlib
import hashlib
import math
import os
import re
import secrets
from datetime import datetime, timezone
from pathlib import Path
from typing import BinaryIO

_LEAST_MEGABYTES = 10
_LARGEST_FILE = 64_000_000


class Folder:
    def __init__(self, path: str | Path, megabytes: float, owner: str) -> None:
        if not _LEAST_MEGABYTES <= megabytes < math.inf:
            raise ValueError(f"a recording needs {_LEAST_MEGABYTES} MB or more, not {megabytes}")
        if path == "":
            raise ValueError("the folder to record in is empty text")
        self._path = Path(path).expanduser().absolute()  # the program may change its own later
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(self._path, os.W_OK | os.X_OK):
            raise PermissionError(f"cannot record in {self._path}: it is not writable")
        self.limit = int(megabytes * 1e6)
        self.file_size = min(self.limit // 8, _LARGEST_FILE)
        # The digest tells apart two owners whose names differ only in what a file's name lacks.
        readable = re.sub(r"[^A-Za-z0-9]+", "-", owner)[:24]
        self._ending = f"_{readable}_{hashlib.sha256(owner.encode()).hexdigest()[:8]}.mcap"
        self._own_name = re.compile(r"\d{8}T\d{6}\.\d{6}Z_[0-9a-f]{4}" + re.escape(self._ending))

    def new_file(self, size: int) -> BinaryIO:
        """First delete the owner's oldest files, until `size` more bytes fit the limit."""
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        files = self._own_files()
        excess = sum(length for _, length, _ in files) + size - self.limit
        for _, length, path in sorted(files):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= length
        name = (
            f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%f}Z_{secrets.token_hex(2)}{self._ending}"
        )
        return open(self._path / name, "xb", opener=lambda p, flags: os.open(p, flags, 0o600))

    def _own_files(self) -> list[tuple[int, int, Path]]:
        """When each was last written, and its size."""
        files = []
        for path in self._path.iterdir():
            if self._own_name.fullmatch(path.name) and path.is_file() and not path.is_symlink():
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path))
        return files
