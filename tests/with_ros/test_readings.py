"""The node's reading of messages, which needs no ROS."""

import dataclasses
import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from pi0_client import InvalidObservation
from pi0_ros.readings import Readings, name_joints, name_topics
from tests.client.control.robot import DESCRIPTION

RGB = np.arange(2 * 5 * 3, dtype=np.uint8).reshape(2, 5, 3)
RGBA = np.dstack([RGB, RGB[..., 0]])


def message(at, **fields):
    return SimpleNamespace(
        header=SimpleNamespace(stamp=SimpleNamespace(sec=at, nanosec=0)), **fields
    )


def padded_image(encoding, pixels):
    rows = np.pad(pixels.reshape(2, -1), ((0, 0), (0, 3)))
    return message(1, encoding=encoding, height=2, width=5, step=len(rows[0]), data=rows.tobytes())


def frame_of(image):
    readings = Readings()
    readings.add_image("top", image)
    return readings.frames()["top"]


@pytest.mark.parametrize(
    ("encoding", "pixels", "expected"),
    [
        ("rgb8", RGB, RGB),
        ("bgr8", RGB[..., ::-1], RGB),
        ("rgba8", RGBA, RGB),
        ("bgra8", RGBA[..., [2, 1, 0, 3]], RGB),
        ("mono8", RGB[..., 0], RGB[..., [0, 0, 0]]),
    ],
)
def test_each_encoding_becomes_rgb(encoding, pixels, expected):
    np.testing.assert_array_equal(frame_of(padded_image(encoding, pixels)), expected)


def test_compressed_and_unreadable_images():
    Image.fromarray(RGB).save(file := io.BytesIO(), "PNG")
    np.testing.assert_array_equal(frame_of(message(1, data=file.getvalue())), RGB)
    for image, cause in ((padded_image("16UC1", RGB), "16UC1"), (message(1, data=b"x"), "'top'")):
        with pytest.raises(InvalidObservation, match=cause):
            frame_of(image)


def test_joints_are_merged_by_name_and_older_messages_are_ignored():
    readings = Readings(since=10)
    readings.add_joint_state(message(9, name=["x", "y"], position=[7, 7]))
    readings.add_image("top", message(9))
    readings.add_joint_state(message(12, name=["y"], position=[2]))
    readings.add_joint_state(message(13, name=["x", "y"], position=[]))
    assert readings.missing(["top"], ["x", "y"]) == ["top", "x"]
    readings.add_joint_state(message(11, name=["y", "x"], position=[7, 1]))
    assert readings.state(["x", "y"]) == [1, 2] and readings.stamps(["x", "y"]) == {"state": 11}


def test_the_joints_are_the_checkpoints_unless_parameters_rename_them():
    def described(*names):
        return dataclasses.replace(DESCRIPTION, state_names=(), action_names=names)

    assert name_joints(described("x.pos", "y.pos"), [], []) == (["x", "y"], ["x", "y"])
    assert name_joints(described(), [], ["a", "b"]) == (["a", "b"], ["a", "b"])
    assert name_joints(described("x", "y"), [], ["x", "b"]).commanded == ["x", "b"]
    for description, joints, cause in (
        (described(), [], "set the parameter 'joints'"),
        (described("x", "y"), ["y", "x"], "in its order"),
        (described("x", "y"), ["y", "renamed"], "in its order"),
        (described("x.pos", "base.vel"), [], "only positions"),
    ):
        with pytest.raises(InvalidObservation, match=cause):
            name_joints(description, [], joints)


def test_each_camera_has_its_own_topic():
    cameras = [f"observation.images.{name}" for name in ("left.rgb", "right.rgb", "top")]
    assert [*name_topics(cameras).values()] == ["images/left_rgb", "images/right_rgb", "images/top"]
    with pytest.raises(ValueError, match="share a topic"):
        name_topics(["top", "observation.images.top"])
