"""The node's parameters. docs/ros2.md explains them."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor

from pi0_client import Controller, Credentials
from pi0_client.client import DEFAULT_ADDRESS
from pi0_client.recording.recorder import DEFAULT_MEGABYTES


@dataclass(frozen=True)
class Parameters:
    address: str = DEFAULT_ADDRESS
    hz: float = 50.0
    task: str = ""
    cameras: list[str] = field(default_factory=list)
    compressed: bool = False
    joints: list[str] = field(default_factory=list)
    state_joints: list[str] = field(default_factory=list)
    lookahead: float = 0.2

    low: float | list[float] = -math.inf
    high: float | list[float] = math.inf
    max_step: float | list[float] = math.inf
    max_sensor_age: float = 0.5
    absent_cameras: list[str] = field(default_factory=list)
    replan_after: int | None = None
    seed: int | None = None
    jpeg_quality: int | None = None
    stop_and_wait: bool = False
    rtc: bool = True
    compress: bool = True
    allow_other_hz: bool = False
    allow_checkpoint_change: bool = False
    allow_frozen_cameras: bool = False
    name: str | None = None
    record: str | None = None
    record_megabytes: float = DEFAULT_MEGABYTES

    token_file: str | None = None
    tls: bool = False
    ca: str | None = None
    certificate: str | None = None
    key: str | None = None
    server_name: str | None = None

    @classmethod
    def declare(cls, node: Any) -> "Parameters":
        values, defaults = {}, cls()
        for name in (each.name for each in fields(cls)):
            default = getattr(defaults, name)
            # Any type, so that hz:=50 is as good as hz:=50.0, and a bound may be a list.
            descriptor = ParameterDescriptor(dynamic_typing=True, read_only=True)
            value = node.declare_parameter(name, default or None, descriptor).value
            if isinstance(default, bool) and not isinstance(value, bool | None):
                raise ValueError(f"the parameter {name!r} must be true or false, not {value!r}")
            if isinstance(default, list) and isinstance(value, str):
                value = [value]
            values[name] = default if value is None else value
        parameters = cls(**values)
        if not parameters.cameras:
            raise ValueError("set the parameter 'cameras' to the checkpoint's cameras' names")
        return parameters

    def make_controller(self) -> Controller:
        credentials = Credentials(
            token_file=self.token_file, tls=self.tls, ca=self.ca,
            certificate=self.certificate, key=self.key, server_name=self.server_name,
        )  # fmt: skip
        return Controller(
            self.address,
            self.hz,
            credentials=credentials,
            replan_after=self.replan_after,
            stop_and_wait=self.stop_and_wait,
            rtc=self.rtc,
            limits=(self.low, self.high),
            max_step=self.max_step,
            seed=self.seed,
            max_sensor_age=self.max_sensor_age,
            absent_cameras=self.absent_cameras,
            allow_other_hz=self.allow_other_hz,
            allow_checkpoint_change=self.allow_checkpoint_change,
            allow_frozen_cameras=self.allow_frozen_cameras,
            compress=self.compress,
            jpeg_quality=self.jpeg_quality,
            name=None if self.name is None else str(self.name),  # name:=7 is a number
            record=self.record,
            record_megabytes=self.record_megabytes,
        )
