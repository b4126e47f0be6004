"""One robot's Infer stream: each request in, exactly one response out."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from functools import partial

from google.protobuf.message import DecodeError

from pi0_client.errors import InvalidObservation
from pi0_client.observations import write_matrix
from pi0_model.errors import InferenceError, ObservationError
from pi0_model.transforms import ModelInput
from pi0_proto import policy_pb2 as pb
from pi0_server.dispatcher import Dispatcher, Outcome
from pi0_server.inputs import is_quick, read_request
from pi0_server.metrics import Metrics
from pi0_server.policy import Policy

log = logging.getLogger(__name__)

# Past this many unwritten responses the stream is not read, so a slow reader holds up only itself.
_MAX_UNANSWERED = 8


class RobotStream:
    def __init__(self, policy: Policy, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._policy = policy
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._cameras: Collection[str] = ()
        self._responses: asyncio.Queue[pb.InferResponse | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(_MAX_UNANSWERED)

    async def serve(
        self, messages: AsyncIterator[bytes], write: Callable[[pb.InferResponse], Awaitable[None]]
    ) -> None:
        reading = asyncio.create_task(self._read(messages))
        reading.add_done_callback(lambda _: self._responses.put_nowait(None))
        try:
            while (response := await self._responses.get()) is not None:
                await write(response)
                self._metrics.count(response)
                self._room.release()
            await reading
        finally:
            reading.cancel()
            self._dispatcher.withdraw(self)

    async def _read(self, messages: AsyncIterator[bytes]) -> None:
        async for message in messages:
            await self._room.acquire()
            await self._accept(message)
        for _ in range(_MAX_UNANSWERED):  # the client has said all; let its answers go out
            await self._room.acquire()

    async def _accept(self, message: bytes) -> None:
        arrived, request = time.monotonic(), pb.InferRequest()
        transforms = self._policy.transforms
        try:
            request.ParseFromString(message)
            read = partial(read_request, request, transforms, self._cameras)
            quick = is_quick(request, transforms.recipe.image_size)
            item, self._cameras = read() if quick else await asyncio.to_thread(read)
        except Exception as error:
            self._responses.put_nowait(_refusal(request.request_id, error))
            return
        response = pb.InferResponse(request_id=request.request_id)
        response.chunk.timings.prepare_ms = 1e3 * (time.monotonic() - arrived)
        response.chunk.masked_cameras.extend(
            c.key for c in transforms.recipe.model_cameras if c.key not in self._cameras
        )
        outcome = self._dispatcher.submit(self, item)
        outcome.add_done_callback(partial(self._answer, response, item, arrived))

    def _answer(
        self,
        response: pb.InferResponse,
        item: ModelInput,
        arrived: float,
        done: asyncio.Future[Outcome | None],
    ) -> None:
        try:
            if (outcome := done.result()) is None:
                response.superseded.SetInParent()
            else:
                chunk = response.chunk
                write_matrix(chunk.actions, self._policy.transforms.finish(item, outcome.actions))
                chunk.fingerprint = self._policy.fingerprint
                chunk.timings.MergeFrom(
                    pb.Timings(
                        queue_ms=outcome.queue_ms,
                        batch_size=outcome.batch_size,
                        total_ms=1e3 * (time.monotonic() - arrived),
                        **outcome.times._asdict(),
                    )
                )
        except Exception as error:
            response = _refusal(response.request_id, error)
        self._responses.put_nowait(response)


def _refusal(request_id: int, error: Exception) -> pb.InferResponse:
    code, message = pb.ERROR_CODE_INVALID_OBSERVATION, str(error)
    if isinstance(error, DecodeError):
        request_id, message = 0, "the message is not a pi0.v1.InferRequest"
    elif isinstance(error, InferenceError):
        code = pb.ERROR_CODE_INFERENCE_FAILED
    elif not isinstance(error, ObservationError | InvalidObservation):
        log.error("request %d failed", request_id, exc_info=error)
        code, message = pb.ERROR_CODE_INFERENCE_FAILED, "the server failed; see its log"
    log.debug("request %d refused: %r", request_id, message)
    return pb.InferResponse(request_id=request_id, error=pb.Error(code=code, message=message))
