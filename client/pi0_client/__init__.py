"""The robot's side of pi0-serve. It needs numpy, grpcio, protobuf and pillow, and no torch."""

from pi0_client.async_client import AsyncPolicyClient
from pi0_client.client import Observation, PolicyClient
from pi0_client.control.loop import Statistics
from pi0_client.controller import Controller
from pi0_client.credentials import Credentials
from pi0_client.errors import (
    InferenceFailed,
    InvalidObservation,
    PolicyError,
    PolicyTimeout,
    RobotHeld,
    ServerBusy,
    ServerUnavailable,
    Unauthorized,
    UnknownPolicy,
    UnsafeAction,
)
from pi0_client.wire.replies import Camera, Chunk, Description, Ranges, Timings

__all__ = [
    "AsyncPolicyClient",
    "Camera",
    "Chunk",
    "Controller",
    "Credentials",
    "Description",
    "InferenceFailed",
    "InvalidObservation",
    "Observation",
    "PolicyClient",
    "PolicyError",
    "PolicyTimeout",
    "Ranges",
    "RobotHeld",
    "ServerBusy",
    "ServerUnavailable",
    "Statistics",
    "Timings",
    "Unauthorized",
    "UnknownPolicy",
    "UnsafeAction",
]
