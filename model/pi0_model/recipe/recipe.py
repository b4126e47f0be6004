"""The recipe: everything but the weights that defines a policy. See docs/checkpoints.md."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, TypeVar

from pi0_model.errors import SetupError
from pi0_model.network.sizes import PolicyKind

RtcMode = Literal["guided", "exact", "trained", "off"]
RtcSchedule = Literal["linear", "exp", "ones", "zeros"]
Normalization = Literal["identity", "mean_std", "min_max", "quantiles", "quantile10"]
Style = Literal["lerobot", "openpi"]
Vector = tuple[float, ...]

# Every field has one role. Only those that decide the actions are in the fingerprint.
Role = Literal["decides", "refuses", "describes"]
_T = TypeVar("_T")
Decides = Annotated[_T, "decides"]
Refuses = Annotated[_T, "refuses"]  # whether a request is served, but never with what
Describes = Annotated[_T, "describes"]

STATISTICS_FOR: dict[Normalization, tuple[str, ...]] = {
    "identity": (),
    "mean_std": ("mean", "std"),
    "min_max": ("min", "max"),
    "quantiles": ("q01", "q99"),
    "quantile10": ("q10", "q90"),
}
ALOHA_DIMENSIONS = 14
# Each of these sizes a buffer or a captured graph.
UPPER_LIMITS = {
    "action_horizon": 1024,
    "num_steps": 200,
    "max_prompt_tokens": 2048,
    "max_decoding_steps": 2048,
}


@dataclass(frozen=True)
class Camera:
    key: str  # what the checkpoint's own robots send
    aliases: tuple[str, ...] = ()
    # An "empty" camera is a slot that the checkpoint was trained without.
    use: Literal["required", "optional", "empty", "ignored"] = "optional"


@dataclass(frozen=True)
class StatePart:
    key: str
    size: int


@dataclass(frozen=True)
class Statistics:
    mean: Vector | None = None
    std: Vector | None = None
    min: Vector | None = None
    max: Vector | None = None
    q01: Vector | None = None
    q99: Vector | None = None
    q10: Vector | None = None
    q90: Vector | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    policy: Decides[PolicyKind]

    cameras: Decides[tuple[Camera, ...]]  # in the model's order
    black_slots: Decides[tuple[int, ...]] = ()  # places in that order that are always black
    image_size: Decides[int] = 224
    image_resize: Decides[Literal["bilinear", "pillow_bilinear"]] = "bilinear"
    image_border: Decides[float] = -1.0  # on the model's scale, where black is -1
    vision_heads: Decides[int] = 16

    state_dim: Decides[int]  # as a robot sends it
    state_indices: Decides[tuple[int, ...]] = ()  # the entries that the policy takes; empty for all
    state_names: Describes[tuple[str, ...]] = ()
    state_parts: Decides[tuple[StatePart, ...]] = ()  # how a robot splits it on the openpi port
    state_normalization: Decides[Normalization]
    state_statistics: Decides[Statistics] = Statistics()
    pin_constant_state: Decides[bool] = True
    allow_far_state: Refuses[bool] = False

    action_dim: Decides[int]
    action_names: Describes[tuple[str, ...]] = ()
    action_normalization: Decides[Normalization]
    action_statistics: Decides[Statistics] = Statistics()
    relative_actions: Decides[tuple[bool, ...]] = ()  # for each dimension; empty if none is

    robot_conversion: Decides[Literal["none", "aloha", "aloha_before_july_2025"]] = "none"
    normalization_style: Decides[Style] = "lerobot"
    normalization_eps: Decides[float] = 1e-8
    raw_units: Decides[bool] = False

    prompt_style: Decides[Style] = "lerobot"
    default_prompt: Decides[str | None] = None
    max_prompt_tokens: Decides[int]
    truncate_prompt: Refuses[bool] = False
    state_in_prompt: Decides[bool] = True  # never for π0
    prompt_state_width: Decides[int] = 0  # the state in the prompt is padded to this width

    action_horizon: Decides[int] = 50
    n_action_steps: Describes[int] = 50
    control_hz: Describes[float | None] = None
    num_steps: Decides[int] = 10
    min_period: Decides[float] = 0.004
    max_period: Decides[float] = 4.0
    rope_frequencies: Decides[Literal["exact", "bfloat16"]] = "exact"

    max_decoding_steps: Decides[int] = 256
    fast_skip_tokens: Decides[int] = 128
    require_action_prefix: Refuses[bool] = True
    zero_fill_short_chunks: Refuses[bool] = False
    truncate_long_chunks: Refuses[bool] = False
    max_normalized_action: Refuses[float] = 10.0

    rtc_mode: Decides[RtcMode] = "guided"
    rtc_schedule: Decides[RtcSchedule] = "linear"
    rtc_max_guidance_weight: Decides[float] = 10.0
    rtc_execution_horizon: Decides[int | None] = None  # the steps that are guided; None is all
    rtc_training_max_delay: Decides[int] = 0

    openpi_metadata: Describes[dict[str, Any] | None] = None  # the openpi port's first message

    def __post_init__(self) -> None:
        if problem := next(self._problems(), None):
            raise SetupError(problem)

    @property
    def model_cameras(self) -> tuple[Camera, ...]:
        return tuple(camera for camera in self.cameras if camera.use != "ignored")

    @property
    def selected_dim(self) -> int:
        """The state's size after `state_indices`. Its statistics and relative actions use that."""
        return len(self.state_indices) or self.state_dim

    @property
    def prompt_has_state(self) -> bool:
        return self.policy != "pi0" and self.state_in_prompt

    @property
    def model_sees_state(self) -> bool:
        return self.policy == "pi0" or self.state_in_prompt

    @property
    def reads_state(self) -> bool:
        return self.model_sees_state or any(self.relative_actions)

    @property
    def longest_text(self) -> int:
        """LeRobot's π0-FAST adds a second BOS after the prompt."""
        return self.max_prompt_tokens + (
            self.policy == "pi0_fast" and self.prompt_style == "lerobot"
        )

    def _problems(self) -> Iterator[str]:
        positive = (
            *("image_size", "vision_heads", "state_dim", "action_dim", "normalization_eps"),
            *("n_action_steps", "control_hz", "min_period", "max_period", *UPPER_LIMITS),
            *("rtc_max_guidance_weight", "rtc_execution_horizon", "max_normalized_action"),
        )
        for name in positive:
            if (value := getattr(self, name)) is not None and value <= 0:
                yield f"{name} must be positive, not {value}"
        for name, limit in UPPER_LIMITS.items():
            if getattr(self, name) > limit:
                yield f"{name} must be at most {limit}, not {getattr(self, name)}"
        if self.rtc_mode == "trained" and self.rtc_training_max_delay <= 0:
            yield "rtc_mode 'trained' needs a checkpoint trained with rtc_training_max_delay"
        if self.policy == "pi0_fast" and self.rtc_mode != "off":
            yield "real-time chunking does not apply to pi0_fast, which has no denoising to steer"
        if self.robot_conversion != "none" and {self.selected_dim, self.action_dim} != {
            ALOHA_DIMENSIONS
        }:
            yield f"robot_conversion {self.robot_conversion!r} needs {ALOHA_DIMENSIONS} dimensions"
        if self.robot_conversion != "none" and self.raw_units:
            yield "raw_units cannot be combined with robot_conversion, which takes robot units"
        if outside := [i for i in self.state_indices if not 0 <= i < self.state_dim]:
            yield (
                f"state_indices has {outside[0]}, but counts from 0 among the state_dim = "
                f"{self.state_dim} values that a robot sends"
            )
        if self.state_parts and sum(part.size for part in self.state_parts) != self.state_dim:
            yield f"the sizes in state_parts do not add up to state_dim, {self.state_dim}"
        if self.black_slots and any(camera.use != "required" for camera in self.model_cameras):
            yield "black_slots needs every camera to be required, so that each keeps its place"
        slots = range(len(self.model_cameras) + len(self.black_slots))
        if list(self.black_slots) != [slot for slot in slots if slot in self.black_slots]:
            yield f"black_slots must be different, rising numbers below {len(slots)}"
        if not self.model_cameras:
            yield "the checkpoint lists no camera"
        names = [name for camera in self.cameras for name in (camera.key, *camera.aliases)]
        if len(set(names)) < len(names):
            yield f"cameras: a name is used twice in {names}"
        for name, size in (
            ("state_names", self.state_dim),
            ("action_names", self.action_dim),
            ("relative_actions", self.action_dim),
        ):
            if len(getattr(self, name)) not in (0, size):
                yield f"{name} has {len(getattr(self, name))} entries, expected {size}"
        if any(self.relative_actions[self.selected_dim :]):
            yield f"relative_actions goes past the state's {self.selected_dim} dimensions"
        yield from self._statistics_problems("state", self.selected_dim, self.model_sees_state)
        yield from self._statistics_problems("action", self.action_dim, needed=True)

    def _statistics_problems(self, part: str, size: int, needed: bool) -> Iterator[str]:
        if self.raw_units:
            if any(self.relative_actions):
                yield "raw_units cannot be combined with relative_actions, which are in robot units"
            return
        mode: Normalization = getattr(self, f"{part}_normalization") if needed else "identity"
        statistics = getattr(self, f"{part}_statistics")
        if missing := [name for name in STATISTICS_FOR[mode] if getattr(statistics, name) is None]:
            yield (
                f"the {part} is normalised by {mode}, but the checkpoint has no statistics "
                f"({', '.join(missing)}) for it, so its actions would not be in robot units. Serve "
                "a fine-tuned checkpoint, or pass --norm-stats, or --recipe with "
                '{"raw_units": true} to exchange states and actions in raw model units'
            )
        for field in fields(statistics):
            if (values := getattr(statistics, field.name)) is not None and len(values) != size:
                yield f"{part}_statistics.{field.name} has {len(values)} values, expected {size}"
