"""Bearer tokens, from a file that may change while the server runs."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Callable
from pathlib import Path

from pi0_model.errors import SetupError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
# The colon keeps a name from passing for a token, and the length keeps a token out of the logs.
_LINE = re.compile(r"((?P<name>[^\s:]{1,24}):\s*)?(?P<token>[\w.~+/=-]{16,})", re.ASCII)
_HEADER = re.compile(r"(bearer|api-key) +(?P<token>[!-~]+) *", re.IGNORECASE)


class Tokens:
    """Only digests are kept, so a look-up's timing tells nothing about a token."""

    def __init__(self, file: Path) -> None:
        self._file = file.expanduser()
        try:
            self._content = self._file.read_bytes()
        except OSError as error:
            # Without the path: someone may have passed the token itself.
            raise SetupError(f"cannot read the --token-file: {error.strerror}") from None
        self._names, problems = self._parse()
        if problems or not self._names:
            raise SetupError(problems[0] if problems else f"{self._file} holds no token")

    def holder(self, header: str | None) -> str | None:
        """The name that an Authorization header's token has, if it is valid."""
        match = _HEADER.fullmatch(header or "")
        return self._names.get(_digest(match["token"])) if match else None

    async def follow(self, on_change: Callable[[], None]) -> None:
        """A change counts once it has been read twice, since an editor may empty the file first."""
        last: bytes | None = self._content
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                content = await asyncio.to_thread(self._file.read_bytes)
            except OSError as error:
                content = None
                if last is not None:
                    log.error("cannot read %s (%s); keeping its tokens", self._file, error.strerror)
            if content is not None and content == last != self._content:
                self._content = content
                self._names, problems = self._parse()  # a bad line must not hold up a revocation
                for problem in problems:
                    log.error("%s", problem)
                log.info("%s now holds %d tokens", self._file, len(self._names))
                on_change()
            last = content

    def _parse(self) -> tuple[dict[bytes, str], list[str]]:
        names, problems = {}, []
        for number, line in enumerate(self._content.decode("utf-8-sig", "replace").splitlines(), 1):
            entry = re.sub(r"(^|\s)#.*", "", line).strip()
            if match := _LINE.fullmatch(" ".join(entry.split())):
                names[_digest(match["token"])] = match["name"] or f"line {number}"
            elif entry:
                problems.append(
                    f"{self._file}, line {number}: expected TOKEN or NAME: TOKEN, in UTF-8. A "
                    "token has 16 or more letters, digits or -._~+/=; a name, at most 24 characters"
                )
        return names, problems


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
