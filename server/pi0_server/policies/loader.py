"""A loader as the server sees it. Importing this does not import torch."""

from typing import Protocol

from pi0_model.engine.interface import InSlice
from pi0_model.errors import SetupError
from pi0_server.policies.policy import Policy
from pi0_server.policies.settings import PolicySettings


class DeviceLostError(SetupError):
    """A load has left the device unusable, also for what was being served."""


class Loader(Protocol):
    def start(self, settings: PolicySettings, in_slice: InSlice | None = None) -> Policy:
        """With no `in_slice`, nothing is served yet, and this is the engine's thread."""

    def stop(self, policy: Policy, in_slice: InSlice) -> None:
        """Free whatever only this policy used."""

    def prepare_to_serve(self) -> None:
        """Once, after the first policies have started."""

    def weight_bytes(self) -> int:
        """From any thread. A tensor that policies share counts once."""
