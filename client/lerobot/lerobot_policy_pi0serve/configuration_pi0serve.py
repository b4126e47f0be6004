"""The `--policy.*` flags. docs/from-lerobot.md explains them."""

from dataclasses import dataclass
from pathlib import Path

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.utils.constants import ACTION

from pi0_client import Controller, PolicyClient, UnknownPolicy
from pi0_client.client import DEFAULT_TIMEOUT
from pi0_client.link.agreement import describe_replicas
from pi0_client.link.channel import read_addresses
from pi0_client.settings import RobotSettings

_NO_TRAINING = "pi0serve runs a policy on a server, and cannot be trained"


@PreTrainedConfig.register_subclass("pi0serve")
@dataclass
class Pi0ServeConfig(PreTrainedConfig, RobotSettings):
    timeout: float = DEFAULT_TIMEOUT
    bgr: bool = False
    allow_other_units: bool = False
    low: dict[str, float] | None = None
    high: dict[str, float] | None = None
    max_step: float | dict[str, float] | None = None

    device: str | None = "cpu"
    push_to_hub: bool = False
    action_feature_names: list[str] | None = None  # filled from the server

    def __post_init__(self) -> None:
        """LeRobot reads the features before it makes the policy, so the server is asked here."""
        super().__post_init__()
        if self.replan_after is not None and self.replan_after < 1:
            raise ValueError(f"--policy.replan_after must be at least 1, not {self.replan_after}")
        try:
            self._first_address, self.description = describe_replicas(
                read_addresses(self.address), self.policy, self.credentials, self.timeout
            )
        except UnknownPolicy as error:
            raise UnknownPolicy(f"{error}. Name the policy with --policy.policy=NAME") from None
        shape = (self.description.action_dim,)
        self.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, shape)}
        self.action_feature_names = list(self.description.action_names) or None
        self.pretrained_path = Path(__file__).parent  # a rollout needs one; nothing is read from it

    def make_client(self) -> PolicyClient:
        return PolicyClient(
            self._first_address, policy=self.policy, credentials=self.credentials,
            timeout=self.timeout, bgr=self.bgr, jpeg_quality=self.jpeg_quality,
        )  # fmt: skip

    def make_controller(self, hz: float) -> Controller:
        limits = self.low or -float("inf"), self.high or float("inf")
        return self.controller(
            hz,
            limits=limits if self.low or self.high else None,
            max_step=self.max_step,
            bgr=self.bgr,
        )

    # The rest is what LeRobot asks of every policy, for training.
    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def validate_features(self) -> None:
        """The server checks each observation."""

    def get_optimizer_preset(self) -> None:
        raise NotImplementedError(_NO_TRAINING)

    def get_scheduler_preset(self) -> None:
        raise NotImplementedError(_NO_TRAINING)
