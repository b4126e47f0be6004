"""One request, from its validation to its reply. Both ports come through here."""

import asyncio
import contextlib
import logging
import math
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from pi0_client.errors import InvalidObservation
from pi0_model.errors import InferenceError, ObservationError, UndecodableError
from pi0_proto import policy_pb2 as pb
from pi0_server.batching.dispatcher import Busy, Dispatcher, Superseded
from pi0_server.monitoring.logs import RobotLog
from pi0_server.monitoring.metrics import Metrics
from pi0_server.policies.decoders import Decoders
from pi0_server.policies.inputs import Incoming, Observation, count_pixels, is_quick
from pi0_server.policies.policy import Policy
from pi0_server.policies.version import Version

log = logging.getLogger(__name__)

_MAX_DECODED = 128  # requests with no reservation whose resized frames wait for the engine
_READS_PER_SECOND = 500  # of all such requests together, beside robots
_BUSY = "the server is busy: the robots that have joined it need all its time"


@dataclass(eq=False)
class Robot:
    """All that the server remembers of a stream between its requests."""

    log: RobotLog
    cameras: Collection[str] = ()


@dataclass
class Pipeline:
    dispatcher: Dispatcher
    metrics: Metrics
    joined: set[Robot] = field(default_factory=set)
    _decoders: Decoders = field(default_factory=Decoders)
    _decoded: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_MAX_DECODED))
    _next_read: float = 0.0

    async def answer(
        self, incoming: Incoming, robot: Robot, version: Version, arrived: float,
        on_queued: Callable[[], None],
    ) -> pb.InferResponse:  # fmt: skip
        """`on_queued` tells the stream that its next request can no longer overtake this one.
        The frames are freed right after it.

        Raises NoLongerFits, and turns any other error into a response.
        """
        policy, request_id = version.policy, incoming.request.request_id
        response, deadline = pb.InferResponse(request_id=request_id), math.inf
        if incoming.request.HasField("deadline_ms"):
            deadline = arrived + incoming.request.deadline_ms / 1e3
        self.dispatcher.claim(robot, arrived)
        try:
            with contextlib.ExitStack() as places:
                # 1. Validate it, decode and resize its frames, and tokenise its prompt.
                if is_quick(incoming, policy.transforms.recipe.image_size):
                    observation = policy.read(incoming, robot.cameras)
                else:
                    observation = await self._read_on_a_thread(policy, incoming, robot, places)
                robot.cameras = observation.cameras
                self._log_doubts(policy, observation, robot, request_id)
                prepared = time.monotonic()

                # 2. Wait for its turn in a batch, and for the engine.
                queued = self.dispatcher.submit(
                    robot, policy.engine, observation.model_input, deadline
                )
                on_queued()
                incoming.drop_frames()
                outcome = await queued

            # 3. Turn the model's output into checked actions in the robot's units.
            policy.write(response.chunk, observation, outcome.actions)
        except Superseded:
            response.superseded.SetInParent()
            return response
        except Exception as error:
            return self.refusal(error, robot, request_id)

        # 4. Say where its time went.
        finished, timings = time.monotonic(), response.chunk.timings
        timings.prepare_ms = 1e3 * (prepared - arrived)
        timings.total_ms = 1e3 * (finished - arrived)
        timings.vision_ms, timings.prefix_ms, timings.denoise_ms = outcome.times
        timings.queue_ms, timings.batch_size = outcome.queue_ms, outcome.batch_size
        response.chunk.robots, response.chunk.policy_name = len(self.joined), version.name
        version.metrics.request_seconds.observe(finished - arrived)
        version.metrics.engine_seconds.inc(sum(outcome.times) / 1e3 / outcome.batch_size)
        if finished > deadline:
            self.metrics.deadlines_missed.inc()
            version.metrics.deadlines_missed.inc()
        return response

    def pause_before_reading(self, robot: Robot) -> float:
        """Seconds. Beside robots, streams with no allowance take turns at the event loop."""
        now, reserved_from = time.monotonic(), self.dispatcher.reserved_from(robot)
        if reserved_from <= now or not self.dispatcher.holds_time_back:
            return 0.0
        turn = max(self._next_read, now)
        if reserved_from < turn:
            return reserved_from - now
        self._next_read = turn + 1 / _READS_PER_SECOND
        return turn - now

    def refusal(self, error: Exception, robot: Robot, request_id: int) -> pb.InferResponse:
        """Count and log an error, and word it for the robot."""
        code, message = pb.ERROR_CODE_INVALID_OBSERVATION, str(error)
        if isinstance(error, ObservationError | InvalidObservation):
            cause = getattr(error, "cause", "frame")  # the client's own checks are of frames
            code = pb.ERROR_CODE_TOO_MANY_REQUESTS if cause == "rate" else code
            self.metrics.refusals[cause].inc()
        elif isinstance(error, Busy):
            cause, code, message = "busy", pb.ERROR_CODE_BUSY, _BUSY
        else:
            cause, code = "inference", pb.ERROR_CODE_INFERENCE_FAILED
            if not isinstance(error, InferenceError):
                log.error("request %d failed", request_id, exc_info=error)
                message = "the server failed; see its log"
        if isinstance(error, UndecodableError):
            self.metrics.undecodable.inc()
        traceback.clear_frames(error.__traceback__)  # or they keep its pixels until a collection
        robot.log.once(cause, f"a request was refused: {message!r}", request_id)
        return pb.InferResponse(request_id=request_id, error=pb.Error(code=code, message=message))

    async def _read_on_a_thread(
        self, policy: Policy, incoming: Incoming, robot: Robot, places: contextlib.ExitStack
    ) -> Observation:
        read = partial(policy.read, incoming, robot.cameras)
        if self.dispatcher.reserved_from(robot) < math.inf:
            return await self._decoders.run_reserved(
                partial(read, in_parallel=True), partial(count_pixels, incoming)
            )
        await self._decoded.acquire()
        places.callback(self._decoded.release)
        beside_robots = self.dispatcher.holds_time_back
        return await self._decoders.run_unreserved(
            partial(read, in_parallel=not beside_robots), beside_robots
        )

    def _log_doubts(
        self, policy: Policy, observation: Observation, robot: Robot, request_id: int
    ) -> None:
        if far := observation.far_state:
            self.metrics.far_states.inc()
            robot.log.once("units", f"the state is far from the training data at {far}", request_id)
        cameras, sent = policy.transforms.recipe.cameras, observation.cameras
        if absent := [c.key for c in cameras if c.use == "optional" and c.key not in sent]:
            robot.log.once("masked", f"serving without the cameras {absent}", request_id)
