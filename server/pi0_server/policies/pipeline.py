"""One request, from its validation to its reply. Both ports come through here."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from pi0_client.errors import InvalidObservation
from pi0_model.errors import InferenceError, ObservationError, UndecodableError
from pi0_proto import policy_pb2 as pb
from pi0_server.batching.dispatcher import Dispatcher, Superseded
from pi0_server.monitoring.logs import RobotLog
from pi0_server.monitoring.metrics import Metrics
from pi0_server.policies.inputs import Observation, is_quick
from pi0_server.policies.policy import Policy

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Robot:
    """All that the server remembers of a stream between its requests."""

    log: RobotLog
    cameras: Collection[str] = ()


@dataclass
class Pipeline:
    policy: Policy
    dispatcher: Dispatcher
    metrics: Metrics
    joined: set[Robot] = field(default_factory=set)

    async def answer(
        self, request: pb.InferRequest, robot: Robot, arrived: float, on_queued: Callable[[], None]
    ) -> pb.InferResponse:
        """`on_queued` tells the stream that its next request can no longer overtake this one."""
        policy, response = self.policy, pb.InferResponse(request_id=request.request_id)
        try:
            # 1. Validate it, decode and resize its frames, and tokenise its prompt.
            if is_quick(request, policy.transforms.recipe.image_size):
                observation = policy.read(request, robot.cameras)
            else:
                observation = await asyncio.to_thread(policy.read, request, robot.cameras)
            robot.cameras = observation.cameras
            self._log_doubts(observation, robot, request.request_id)
            prepared = time.monotonic()

            # 2. Wait for its turn in a batch, and for the engine.
            has_deadline = request.HasField("deadline_ms")
            deadline = arrived + request.deadline_ms / 1e3 if has_deadline else math.inf
            queued = self.dispatcher.submit(robot, observation.model_input, deadline)
            on_queued()
            outcome = await queued

            # 3. Turn the model's output into checked actions in the robot's units.
            policy.write(response.chunk, observation, outcome.actions)
        except Superseded:
            response.superseded.SetInParent()
            return response
        except Exception as error:
            return self.refusal(error, robot, request.request_id)

        # 4. Say where its time went.
        finished, timings = time.monotonic(), response.chunk.timings
        timings.prepare_ms, timings.total_ms = (
            1e3 * (prepared - arrived),
            1e3 * (finished - arrived),
        )
        timings.vision_ms, timings.prefix_ms, timings.denoise_ms = outcome.times
        timings.queue_ms, timings.batch_size = outcome.queue_ms, outcome.batch_size
        response.chunk.robots = len(self.joined)
        if finished > deadline:
            self.metrics.deadlines_missed.inc()
        return response

    def refusal(self, error: Exception, robot: Robot, request_id: int) -> pb.InferResponse:
        """Count and log an error, and word it for the robot."""
        code, message = pb.ERROR_CODE_INVALID_OBSERVATION, str(error)
        if isinstance(error, ObservationError | InvalidObservation):
            cause = getattr(error, "cause", "frame")  # the client's own checks are of frames
            code = pb.ERROR_CODE_TOO_MANY_REQUESTS if cause == "rate" else code
            self.metrics.refusals[cause].inc()
        else:
            cause, code = "inference", pb.ERROR_CODE_INFERENCE_FAILED
            if not isinstance(error, InferenceError):
                log.error("request %d failed", request_id, exc_info=error)
                message = "the server failed; see its log"
        if isinstance(error, UndecodableError):
            self.metrics.undecodable.inc()
        robot.log.once(cause, f"a request was refused: {message!r}", request_id)
        return pb.InferResponse(request_id=request_id, error=pb.Error(code=code, message=message))

    def _log_doubts(self, observation: Observation, robot: Robot, request_id: int) -> None:
        if far := observation.far_state:
            self.metrics.far_states.inc()
            robot.log.once("units", f"the state is far from the training data at {far}", request_id)
        cameras, sent = self.policy.transforms.recipe.cameras, observation.cameras
        if absent := [c.key for c in cameras if c.use == "optional" and c.key not in sent]:
            robot.log.once("masked", f"serving without the cameras {absent}", request_id)
