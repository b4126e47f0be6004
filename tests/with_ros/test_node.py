"""The node, with real rclpy, a real server and the demo's robot."""

import os
import subprocess
from pathlib import Path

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


def test_after_a_stall_the_robot_stays_where_the_lookahead_took_it(report):
    before, after = report["around_a_stall"]
    assert after == before[-1:]


def test_the_names_and_the_recording_reach_the_controller(report):
    script = """
from unittest import mock
from pi0_client import settings
from pi0_ros.parameters import Parameters
given = {"name": 7, "policy": 8, "record": "here", "record_megabytes": 5, "cameras": "top"}
node = mock.Mock()
node.declare_parameter = lambda name, default, _: mock.Mock(value=given.get(name, default))
with mock.patch.object(settings, "Controller") as made:
    Parameters.declare(node).make_controller()
assert [made.call_args.kwargs[key] for key in list(given)[:4]] == ["7", "8", "here", 5]
"""
    subprocess.run([os.environ["ROS_PYTHON"], "-c", script], check=True)


def test_an_operators_verdict_reaches_the_controller(report, tmp_path):
    only_loopback = "unshare", "--map-root-user", "--net", "sh", "-c", in_ros._ONLY_LOOPBACK, "sh"
    script = Path(__file__).with_name("finish_episode.py")
    settings = {"FASTDDS_BUILTIN_TRANSPORTS": "UDPv4", "ROS_LOG_DIR": str(tmp_path)}
    command = [*only_loopback, os.environ["ROS_PYTHON"], script]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=180)
