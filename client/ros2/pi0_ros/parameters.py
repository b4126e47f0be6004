"""The node's parameters. docs/ros2.md explains them."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor

from pi0_client import Controller
from pi0_client.control.options import Options
from pi0_client.settings import RobotSettings


@dataclass
class Parameters(RobotSettings):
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
    max_sensor_age: float = Options.max_sensor_age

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
            if name in ("name", "policy") and value is not None:
                value = str(value)  # name:=7 is a number
            values[name] = default if value is None else value
        parameters = cls(**values)
        if not parameters.cameras:
            raise ValueError("set the parameter 'cameras' to the checkpoint's cameras' names")
        return parameters

    def make_controller(self) -> Controller:
        return self.controller(
            self.hz,
            limits=(self.low, self.high),
            max_step=self.max_step,
            max_sensor_age=self.max_sensor_age,
        )
