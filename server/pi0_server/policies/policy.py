"""A loaded policy: how it describes itself, reads a request and writes a chunk."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from pi0_client.wire.matrices import write_matrix
from pi0_model.engine.interface import Runner
from pi0_model.transforms import Transforms
from pi0_model.transforms.prompts import MAX_PROMPT_BYTES
from pi0_proto import policy_pb2 as pb
from pi0_server.policies.inputs import MAX_FRAME_PIXELS, Incoming, Observation, read_request

MAX_MESSAGE_BYTES = 128 * 2**20  # five raw 4K frames
MAX_STREAMS = 1024
MAX_REQUESTS_PER_SECOND = 1000


@dataclass(frozen=True)
class Policy:
    transforms: Transforms
    engine: Runner
    fingerprint: str
    device_bytes: Callable[[], int] = int  # from any thread
    fallback: str | None = None  # why the engine is not on this device's fastest path

    def infer(self, requests: Sequence[pb.InferRequest]) -> list[pb.Chunk]:
        """One batch, with no server. A server queues each request between `read` and `write`."""
        observations = [self.read(Incoming(request)) for request in requests]
        outputs = self.engine.run([each.model_input for each in observations]).actions
        chunks = [pb.Chunk() for _ in requests]
        for chunk, observation, output in zip(chunks, observations, outputs, strict=True):
            self.write(chunk, observation, output)
        return chunks

    def read(
        self, incoming: Incoming, earlier_cameras: Collection[str] = (), in_parallel: bool = False
    ) -> Observation:
        """`in_parallel` lets it resize each frame on a thread of its own."""
        return read_request(incoming, self.transforms, earlier_cameras, in_parallel)

    def write(self, chunk: pb.Chunk, observation: Observation, output: NDArray[Any]) -> None:
        """`output` is the engine's, for this observation."""
        transforms, item = self.transforms, observation.model_input
        actions, chunk.zero_filled = transforms.decode(output)
        write_matrix(chunk.actions, transforms.finish(item, actions))
        chunk.fingerprint = self.fingerprint
        chunk.continued_steps = item.guide.held_rows if item.guide else 0
        chunk.far_state.extend(observation.far_state)
        chunk.masked_cameras.extend(
            c.key for c in transforms.recipe.model_cameras if c.key not in observation.cameras
        )

    @cached_property
    def description(self) -> pb.DescribeResponse:
        recipe = self.transforms.recipe
        return pb.DescribeResponse(
            policy=recipe.policy,
            fingerprint=self.fingerprint,
            cameras=[
                pb.Camera(
                    key=camera.key,
                    names=self.transforms.cameras.names(camera),
                    use=pb.CameraUse.Value(f"CAMERA_USE_{camera.use.upper()}"),
                )
                for camera in recipe.cameras
            ],
            image_size=recipe.image_size,
            resize_rule=pb.ResizeRule.Value(f"RESIZE_RULE_{recipe.image_resize.upper()}"),
            state_dim=recipe.state_dim,
            state_names=recipe.state_names,
            action_dim=recipe.action_dim,
            action_names=recipe.action_names,
            horizon=recipe.action_horizon,
            n_action_steps=min(recipe.n_action_steps, recipe.action_horizon),
            control_hz=recipe.control_hz or 0,
            noise_dim=self.transforms.noise_shape[1],
            raw_units=recipe.raw_units,
            limits=pb.Limits(
                max_message_bytes=MAX_MESSAGE_BYTES,
                max_frame_pixels=MAX_FRAME_PIXELS,
                max_prompt_bytes=MAX_PROMPT_BYTES,
                max_prompt_tokens=recipe.max_prompt_tokens,
                max_streams=MAX_STREAMS,
                max_requests_per_second=MAX_REQUESTS_PER_SECOND,
            ),
            engine=self.engine.name,
            rtc_mode=pb.RtcMode.Value(f"RTC_MODE_{recipe.rtc_mode.upper()}"),
            state_ranges=_ranges(self.transforms.plausibility.state_ranges()),
            action_ranges=_ranges(self.transforms.plausibility.action_ranges()),
        )


def _ranges(ends: NDArray[Any] | None) -> list[pb.Range]:
    return [] if ends is None else [pb.Range(low=low, high=high) for low, high in ends.T.tolist()]
