"""The node, with real rclpy, a real server and the demo's robot."""

import os

import pytest

from testkit import in_ros

HZ = 20


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    if not (python := os.environ.get("ROS_PYTHON")):
        pytest.skip("needs rclpy: run `make test-ros`, or set ROS_PYTHON")
    return in_ros.run(python, tmp_path_factory.mktemp("ros"), episodes=5, hz=HZ, clock="ticks")


def test_it_does_the_task_though_old_messages_keep_coming(report):
    assert report["outcomes"].count("SUCCESS") >= 4, report


def test_a_trajectory_looks_a_fifth_of_a_second_ahead(report):
    assert report["longest_trajectory"] == 1 + HZ // 5


def test_a_stop_a_lost_camera_and_a_shutdown_each_cancel_the_trajectory(report):
    assert report["cancelled"] == [True] * 3 and report["exit_code"] == 0
    assert "'wrist' is too old" in report["without_a_camera"]
