"""Makes what is served follow the policies file, while robots keep moving."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from pi0_model.engine.interface import InSlice
from pi0_model.errors import SetupError
from pi0_server.batching.dispatcher import Dispatcher
from pi0_server.catalog.catalog import Catalog
from pi0_server.catalog.file import Entry, Source
from pi0_server.monitoring.logs import describe_error
from pi0_server.monitoring.metrics import Metrics
from pi0_server.policies.loader import DeviceLostError, Loader
from pi0_server.policies.policy import Policy

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
RETRY_SECONDS = (10.0, 600.0)  # from the first failed load to the longest wait
GAP_SECONDS = 1.0  # how long a slice waits for slack, before it makes way for another
GAP_TRIES = (10, 300)  # after these many such waits, a load logs a warning, and then fails

ReadPolicies = Callable[[], dict[str, Entry]]


class _NoLongerWanted(Exception):
    """The file has changed again while this checkpoint was loading."""


@dataclass
class _Failure:
    message: str
    wait: float
    retry_at: float


class Updater:
    """`review_streams` is called after each change, and now and then as times run out."""

    def __init__(
        self, catalog: Catalog, loader: Loader, dispatcher: Dispatcher, metrics: Metrics,
        review_streams: Callable[[], None],
    ) -> None:  # fmt: skip
        self._catalog, self._loader, self._dispatcher = catalog, loader, dispatcher
        self._metrics, self._review_streams = metrics, review_streams
        self._file_problem: str | None = None
        self._failures: dict[Source, _Failure] = {}

    async def load_first(self, engine_thread: Executor) -> None:
        """Only a canary may fail here. A replica that lacked a policy would pass for ready, and a
        rolling update would then stop those that have it."""
        while due := self._due():
            source, names = due
            try:
                policy = await self._load(source, names, engine_thread, in_slice=None)
            except DeviceLostError:
                raise
            except Exception as error:
                if any(source == entry.current for entry in self._catalog.wanted.values()):
                    if not names:
                        raise
                    raise SetupError(f"the policy {names}: {describe_error(error)}") from error
                self._note_failure(source, names, error, retry_from=math.inf)
            else:
                self._publish({source: policy})
        self._retry_after(RETRY_SECONDS[0])

    def jobs(self, read: ReadPolicies) -> list[Coroutine[None, None, None]]:
        """To run side by side, so that a slow load holds up no rollback and no freeing."""
        return [self._watch(read), self._load_missing(), self._free_unused(), self._end_expired()]

    async def _watch(self, read: ReadPolicies) -> None:
        """A change counts once it has been read twice, since an editor may write in parts."""
        thread = ThreadPoolExecutor(1, "policies-file")
        last: dict[str, Entry] | str | None = None
        while True:
            found: dict[str, Entry] | str
            try:
                found = await asyncio.wrap_future(thread.submit(read))
            except Exception as error:
                found = describe_error(error)
            if found == last:
                self._take_file(found)
            last = found
            await asyncio.sleep(POLL_SECONDS)

    def _take_file(self, found: dict[str, Entry] | str) -> None:
        if found == (self._file_problem or self._catalog.wanted):
            return
        if isinstance(found, str):
            log.error("%s; serving on as before", found)
            self._file_problem = found
        else:
            log.info("the policies file has changed")
            self._catalog.wanted, self._file_problem = found, None
            self._retry_after(0)
        self._publish({})

    async def _load_missing(self) -> None:
        thread = ThreadPoolExecutor(1, "loader")
        while True:
            if due := self._due():
                await self._load_beside_robots(*due, thread)
            else:
                await asyncio.sleep(POLL_SECONDS / 5)

    async def _load_beside_robots(self, source: Source, names: str, thread: Executor) -> None:
        try:
            policy = await self._load(source, names, thread, partial(self._slice_of_load, source))
        except DeviceLostError:
            raise
        except _NoLongerWanted:
            log.info("stopped loading %s, since the file has changed again", names)
        except Exception as error:
            self._note_failure(source, names, error, retry_from=time.monotonic())
        else:
            self._publish({source: policy})
            if source not in self._catalog.loaded:  # the file has changed again
                await self._stop(policy)

    def _slice_of_load(self, source: Source, work: Callable[[], None], seconds: float) -> None:
        """An update waits, or fails, rather than make a robot late."""
        for tries in itertools.count(1):
            if not self._catalog.wants(source):
                raise _NoLongerWanted
            if self._dispatcher.run_in_slack(work, seconds, GAP_SECONDS):
                return
            problem = (
                f"its next step needs the device for {1e3 * seconds:.0f} ms, and the robots have "
                f"left no such gap in {tries * GAP_SECONDS:g} s (pause a few, or add a replica)"
            )
            if tries == GAP_TRIES[0]:
                log.warning("an update is waiting: %s", problem)
            elif tries == GAP_TRIES[1]:  # a new try also forgets an estimate that was too long
                raise SetupError(problem)

    def _slice_of_stop(self, work: Callable[[], None], seconds: float) -> None:
        while not self._dispatcher.run_in_slack(work, seconds, GAP_SECONDS):
            pass

    async def _load(
        self, source: Source, names: str, thread: Executor, in_slice: InSlice | None
    ) -> Policy:
        def start() -> Policy:
            return self._loader.start(source.located(), in_slice)

        if names:
            log.info("loading a checkpoint for %s", names)
        with self._metrics.loading.track_inprogress():
            policy = await asyncio.wrap_future(thread.submit(start))
        self._metrics.loads["loaded"].inc()
        return policy

    async def _free_unused(self) -> None:
        while True:
            unused = self._catalog.remove_unused(time.monotonic())
            while unused:
                await self._stop(unused.pop())
                self._retry_after(0)  # a load may have failed for lack of this memory
            await asyncio.sleep(POLL_SECONDS / 2)

    async def _end_expired(self) -> None:
        while True:
            self._review_streams()
            await asyncio.sleep(POLL_SECONDS / 2)

    async def _stop(self, policy: Policy) -> None:
        await asyncio.to_thread(self._loader.stop, policy, self._slice_of_stop)

    def _due(self) -> tuple[Source, str] | None:
        """The next source to load, and its policies' names as a message gives them."""
        for source, names in self._catalog.missing().items():
            if source not in self._failures or self._failures[source].retry_at <= time.monotonic():
                return source, " and ".join(repr(name) for name in names if name)
        return None

    def _note_failure(
        self, source: Source, names: str, error: Exception, retry_from: float
    ) -> None:
        earlier = self._failures.get(source)
        wait = min(2 * earlier.wait, RETRY_SECONDS[1]) if earlier else RETRY_SECONDS[0]
        message = f"cannot load a checkpoint for {names}: {describe_error(error)}"
        log.error("%s; serving on as before, and trying again in %g s", message, wait)
        log.debug("the cause", exc_info=error)
        self._failures[source] = _Failure(message, wait, retry_from + wait)
        self._metrics.loads["failed"].inc()
        self._publish({})

    def _retry_after(self, seconds: float) -> None:
        for failure in self._failures.values():
            failure.retry_at = time.monotonic() + seconds

    def _publish(self, newly_loaded: dict[Source, Policy]) -> None:
        catalog = self._catalog
        unfit_canaries = catalog.update(time.monotonic(), newly_loaded)
        for problem in unfit_canaries:
            if problem not in catalog.problems:
                log.error("%s", problem)
        missing = catalog.missing()
        self._failures = {s: failure for s, failure in self._failures.items() if s in missing}
        failed = [failure.message for failure in self._failures.values()] + unfit_canaries
        catalog.problems = [self._file_problem, *failed] if self._file_problem else failed
        self._review_streams()
