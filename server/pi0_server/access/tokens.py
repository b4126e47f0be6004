"""Bearer tokens, from a file that may change while the server runs."""

import asyncio
import errno
import hashlib
import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pi0_model.errors import SetupError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_SHORTEST = 16
_TOKEN = rf"[\w.~+/=-]{{{_SHORTEST},}}"
# The colon keeps a name from passing for a token, and the length keeps a token out of the logs.
_LINE = re.compile(rf"((?P<name>[^\s:]{{1,24}}):\s*)?(?P<token>{_TOKEN})", re.ASCII)
_HEADER = re.compile(r"(bearer|api-key) +(?P<token>[!-~]+) *", re.IGNORECASE)
_NO_TEXT = re.compile(r"[\x01-\x08]|\A\0+\Z")


class _Entry(NamedTuple):
    token: str
    name: str


class Tokens:
    """Tokens are looked up by digest, so a look-up's timing tells nothing about one."""

    def __init__(self, file: Path, flag: str = "--token-file") -> None:
        self._file = file.expanduser()
        self._entries: dict[bytes, _Entry] = {}
        self._spare: BinaryIO | None = None
        try:
            self._content = self._read()
        except OSError as error:
            # Without the path: someone may have passed the token itself.
            raise SetupError(f"cannot read the {flag}: {error.strerror}") from None
        self._unreadable: list[str] = []
        self._entries, self._damage = self._parse()
        if self._damage or not self._entries:
            raise SetupError(self._damage[0] if self._damage else f"{self._file} holds no token")

    @property
    def problems(self) -> list[str]:
        return self._unreadable or self._damage

    def holder(self, header: str | None) -> str | None:
        """The name that an Authorization header's token has, if it is valid."""
        match = _HEADER.fullmatch(header or "")
        entry = self._entries.get(_digest(match["token"])) if match else None
        return entry.name if entry else None

    def shares_a_token_with(self, other: "Tokens") -> bool:
        return not self._entries.keys().isdisjoint(other._entries)

    async def follow(self, on_change: Callable[[], None]) -> None:
        """A change counts once it has been read twice, since an editor may empty the file first."""
        last: bytes | None = self._content
        thread = ThreadPoolExecutor(1, "tokens")  # its own, so that no other work can delay it
        while True:
            try:
                content = await asyncio.wrap_future(thread.submit(self._read))
                self._unreadable = []
            except OSError as error:
                content = None
                self._unreadable = [f"cannot read {self._file} ({error.strerror})"]
                if last is not None:
                    log.error("%s; keeping its tokens", self._unreadable[0])
            if content is not None and content == last != self._content:
                self._content = content
                self._entries, self._damage = self._parse()
                for problem in self._damage[:10]:
                    log.error("%s", problem)
                log.info("%s now holds %d tokens", self._file, len(self._entries))
                on_change()
            last = content
            await asyncio.sleep(POLL_SECONDS)

    def _read(self) -> bytes:
        """A descriptor is kept aside for this, so a revocation works when no other is free."""
        try:
            content = self._file.read_bytes()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE) or self._spare is None:
                raise
            self._spare.close()
            self._spare = None
            content = self._file.read_bytes()
        if self._spare is None:
            self._spare = Path(os.devnull).open("rb")  # noqa: SIM115
        return content

    def _parse(self) -> tuple[dict[bytes, _Entry], list[str]]:
        """A damaged line admits nobody new, but a valid token that still shows in it stays."""
        text = self._content.decode("utf-8-sig", "replace")
        if _NO_TEXT.search(text) and not re.search(_TOKEN, text.replace("\0", ""), re.ASCII):
            return self._entries, [f"{self._file} is not a text file"]
        entries, problems, damaged = {}, [], []
        lengths = {len(old.token) for old in self._entries.values()}
        for number, line in enumerate(text.splitlines(), 1):
            written = " ".join(re.sub(r"(^|\s)#.*", "", line).split())
            match = _LINE.fullmatch(written)
            if match and not self._is_two_lines_in_one(match, lengths):
                name = match["name"] or f"line {number}"
                entries[_digest(match["token"])] = _Entry(match["token"], name)
            elif written:
                damaged.append(line.replace("\0", "").partition("#")[0])  # UTF-16 has the NULs
                problems.append(
                    f"{self._file}, line {number}: expected TOKEN or NAME: TOKEN, alone on its "
                    "line and in UTF-8. A token has 16 or more letters, digits or -._~+/=; a name, "
                    "at most 24 characters"
                )
        remains = "\n".join(damaged)
        kept = {digest: old for digest, old in self._entries.items() if old.token in remains}
        if names := [old.name for digest, old in kept.items() if digest not in entries]:
            log.warning("%s stay valid; to revoke one, delete its line or put # first", names[:20])
        return kept | entries, problems

    def _is_two_lines_in_one(self, line: re.Match[str], lengths: set[int]) -> bool:
        """As after an append to a file with no final newline: it only looks valid."""
        name, token = line["name"] or "", line["token"]
        starts = [name[:length] for length in lengths]
        if _digest(token) not in self._entries:
            starts += [token[:length] for length in lengths if len(token) >= length + _SHORTEST]
        return any(_digest(start) in self._entries for start in starts)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
