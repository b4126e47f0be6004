"""The `--policy.*` flags. docs/from-lerobot.md explains them."""

from dataclasses import dataclass, field
from pathlib import Path

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.utils.constants import ACTION

from pi0_client import Controller, Credentials, Description, PolicyClient, ServerUnavailable
from pi0_client.client import DEFAULT_ADDRESS, DEFAULT_TIMEOUT
from pi0_client.recording.recorder import DEFAULT_MEGABYTES

_NO_TRAINING = "pi0serve runs a policy on a server, and cannot be trained"


@PreTrainedConfig.register_subclass("pi0serve")
@dataclass
class Pi0ServeConfig(PreTrainedConfig):
    address: str = DEFAULT_ADDRESS  # HOST:PORT, or several with commas between them
    timeout: float = DEFAULT_TIMEOUT
    seed: int | None = None
    replan_after: int | None = None
    absent_cameras: list[str] = field(default_factory=list)
    jpeg_quality: int | None = None
    bgr: bool = False

    # Only for a robot, not for a simulator.
    stop_and_wait: bool = False
    rtc: bool = True
    compress: bool = True
    low: dict[str, float] | None = None
    high: dict[str, float] | None = None
    max_step: float | dict[str, float] | None = None
    allow_other_hz: bool = False
    allow_checkpoint_change: bool = False
    allow_frozen_cameras: bool = False
    name: str | None = None
    record: str | None = None
    record_megabytes: float = DEFAULT_MEGABYTES

    # There is no flag for the token itself, since LeRobot logs its configuration.
    token_file: str | None = None
    tls: bool = False
    ca: str | None = None
    certificate: str | None = None
    key: str | None = None
    server_name: str | None = None

    device: str | None = "cpu"
    push_to_hub: bool = False
    action_feature_names: list[str] | None = None  # filled from the server

    def __post_init__(self) -> None:
        """LeRobot reads the features before it makes the policy, so the server is asked here."""
        super().__post_init__()
        if self.replan_after is not None and self.replan_after < 1:
            raise ValueError(f"--policy.replan_after must be at least 1, not {self.replan_after}")
        self._first_address, self.description = self._describe()
        shape = (self.description.action_dim,)
        self.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, shape)}
        self.action_feature_names = list(self.description.action_names) or None
        self.pretrained_path = Path(__file__).parent  # a rollout needs one; nothing is read from it

    @property
    def credentials(self) -> Credentials:
        return Credentials(
            token_file=self.token_file, tls=self.tls, ca=self.ca,
            certificate=self.certificate, key=self.key, server_name=self.server_name,
        )  # fmt: skip

    def make_client(self, address: str | None = None) -> PolicyClient:
        return PolicyClient(
            address or self._first_address, credentials=self.credentials, timeout=self.timeout,
            bgr=self.bgr, jpeg_quality=self.jpeg_quality,
        )  # fmt: skip

    def make_controller(self, hz: float) -> Controller:
        has_limits = self.low or self.high
        return Controller(
            self.address,
            hz,
            credentials=self.credentials,
            replan_after=self.replan_after,
            stop_and_wait=self.stop_and_wait,
            rtc=self.rtc,
            limits=(self.low or -float("inf"), self.high or float("inf")) if has_limits else None,
            max_step=self.max_step,
            seed=self.seed,
            absent_cameras=self.absent_cameras,
            allow_other_hz=self.allow_other_hz,
            allow_checkpoint_change=self.allow_checkpoint_change,
            allow_frozen_cameras=self.allow_frozen_cameras,
            bgr=self.bgr,
            compress=self.compress,
            jpeg_quality=self.jpeg_quality,
            name=self.name,
            record=self.record,
            record_megabytes=self.record_megabytes,
        )

    def _describe(self) -> tuple[str, Description]:
        addresses, failures = [address.strip() for address in self.address.split(",")], []
        for address in addresses:
            with self.make_client(address) as client:
                try:
                    return address, client.describe(timeout=self.timeout / len(addresses))
                except ServerUnavailable as error:
                    failures.append(str(error))
        raise ServerUnavailable("; ".join(failures))

    # The rest is what LeRobot asks of every policy, for training.
    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def validate_features(self) -> None:
        """The server checks each observation."""

    def get_optimizer_preset(self) -> None:
        raise NotImplementedError(_NO_TRAINING)

    def get_scheduler_preset(self) -> None:
        raise NotImplementedError(_NO_TRAINING)
