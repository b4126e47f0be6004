"""A loaded policy, and how it describes itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from pi0_model.engine.interface import Runner
from pi0_model.transforms import Transforms
from pi0_model.transforms.prompts import MAX_PROMPT_BYTES
from pi0_proto import policy_pb2 as pb

MAX_MESSAGE_BYTES = 128 * 2**20  # five raw 4K frames
MAX_FRAME_PIXELS = 4096 * 4096
MAX_STREAMS = 1024
MAX_REQUESTS_PER_SECOND = 1000


@dataclass(frozen=True)
class Policy:
    transforms: Transforms
    engine: Runner
    fingerprint: str
    device_bytes: Callable[[], int] = int  # from any thread
    fallback: str | None = None  # why the engine is not on this device's fastest path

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
        )
