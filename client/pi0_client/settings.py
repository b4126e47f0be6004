"""A Controller's options as plain values, for tools that fill a dataclass from their own flags."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from pi0_client.client import DEFAULT_ADDRESS
from pi0_client.control.options import Options
from pi0_client.controller import Controller
from pi0_client.credentials import Credentials
from pi0_client.recording.recorder import DEFAULT_MEGABYTES


@dataclass
class _CredentialSettings:
    # There is none for the token itself, since tools log their settings.
    token_file: str | None = None
    tls: bool = False
    ca: str | None = None
    certificate: str | None = None
    key: str | None = None
    server_name: str | None = None


@dataclass
class _OptionSettings:
    policy: str | None = None
    name: str | None = None
    replan_after: int | None = None
    stop_and_wait: bool = Options.stop_and_wait
    rtc: bool = Options.rtc
    seed: int | None = None
    absent_cameras: list[str] = field(default_factory=list)
    allow_other_hz: bool = Options.allow_other_hz
    allow_checkpoint_change: bool = Options.allow_checkpoint_change
    allow_frozen_cameras: bool = Options.allow_frozen_cameras
    compress: bool = Options.compress
    jpeg_quality: int | None = None
    record: str | None = None
    record_megabytes: float = DEFAULT_MEGABYTES


@dataclass
class RobotSettings(_OptionSettings, _CredentialSettings):
    """Those that mean the same in every tool. A subclass adds its own, such as guards."""

    address: str = DEFAULT_ADDRESS  # HOST:PORT, or several with commas between them

    @property
    def credentials(self) -> Credentials:
        return Credentials(**self._values_of(_CredentialSettings))

    def controller(self, hz: float, **more_options: Any) -> Controller:
        options = self._values_of(_OptionSettings) | more_options
        return Controller(self.address, hz, credentials=self.credentials, **options)

    def _values_of(self, part: type) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(part)}
