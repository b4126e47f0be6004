"""The files, and what a bad disk or a kill does to them."""

import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from pi0_client import PolicyError
from pi0_client.recording import recorder as recorder_module
from pi0_client.recording.entries import Event, Source, Tick
from pi0_client.recording.folder import Folder
from pi0_client.recording.reader import Exchange, read_recording
from pi0_client.recording.recorder import Recorder, Track
from pi0_proto import policy_pb2 as pb
from testkit import reference, wire
from testkit.waiting import wait_until

SAMPLE = reference.DATA / "recording_format_1.mcap"
RANDOM = np.random.default_rng(0)


def start(folder, name="arm"):
    return Track(Recorder(folder, 10, name), Source(name, 50))


def add_exchange(track, prompt):
    noise = RANDOM.integers(0, 256, (400, 400, 3), np.uint8)  # which does not compress
    request = pb.InferRequest(frames=[wire.raw_frame("top", noise)], prompt=prompt)
    track.response(track.request(request, request.ByteSize()), pb.InferResponse())


def read(path, kind):
    return [entry for entry in read_recording(path) if isinstance(entry, kind)]


def test_the_recent_past_stays_within_the_limit_and_other_files_stay(tmp_path):
    other = start(tmp_path, "arm?")  # a name that looks the same in a file's name as the next
    other.event("reset")
    other.recorder.close()
    (theirs,) = tmp_path.iterdir()
    for run in range(2):
        track = start(tmp_path, "arm/")
        for number in range(25):
            add_exchange(track, f"{run} {number}")
        track.recorder.close()
        if run == 0:
            kept = max(tmp_path.iterdir()).rename(tmp_path / "incident.mcap.kept")
    own = set(tmp_path.iterdir()) - {theirs, kept}
    assert theirs.exists() and kept.exists() and track.recorder.dropped == 0
    assert 7e6 < sum(file.stat().st_size for file in own) <= 10e6
    assert {stat.S_IMODE(file.stat().st_mode) for file in own} == {0o600}
    prompts = [each.request.message.prompt for each in read(tmp_path, Exchange)]
    written = [f"{run} {number}" for run in range(2) for number in range(25)]
    assert 14 < len(prompts) < 21 and prompts == written[-len(prompts) :]


@pytest.mark.parametrize("fault", ["hangs", "is full"])
def test_a_bad_disk_costs_counted_entries_and_then_recovers(tmp_path, monkeypatch, fault):
    mended, reached, new_file = threading.Event(), threading.Event(), Folder.new_file

    def faulty(folder, size):
        reached.set()
        if fault == "hangs":
            assert mended.wait(60)
        file = new_file(folder, size)
        if not mended.is_set():
            with Path("/dev/full").open("wb") as full:
                os.dup2(full.fileno(), file.fileno())
        return file

    monkeypatch.setattr(Folder, "new_file", faulty)
    monkeypatch.setattr(recorder_module, "_MOST_WAITING_ENTRIES", 10)
    track = start(tmp_path)
    track.tick([0], None, "")
    assert reached.wait(60)
    for _ in range(30):  # these return although nothing can be written
        track.tick([0], None, "")
    dropped = 20 if fault == "hangs" else 31
    wait_until(lambda: track.recorder.dropped == dropped)
    assert not list(tmp_path.iterdir())
    mended.set()
    wait_until(lambda: len(read(tmp_path, Tick)) == 31 - dropped)
    track.tick([1], None, "")
    track.recorder.close()
    assert read(tmp_path, Tick)[-1].state == [1]
    assert [event.text for event in read(tmp_path, Event)] == [f"{dropped} entries were dropped"]


def test_a_killed_programs_file_opens_and_so_does_any_shorter_one(tmp_path):
    script = """
import sys
from pi0_client import Controller
robot = Controller(sys.argv[1], record=sys.argv[2])
for _ in range(7):
    robot.step({}, [], "")
input()
"""
    folder = tmp_path / "new" / "folder"
    command = [sys.executable, "-c", script, f"unix:{tmp_path}/no-server", folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as robot:
        try:
            wait_until(lambda: folder.exists() and len(read(folder, Tick)) == 7)
        finally:
            robot.send_signal(signal.SIGKILL)
    assert [tick.problem for tick in read(folder, Tick)] == [
        "no replica has taken this robot yet"
    ] * 7

    whole, counts = SAMPLE.read_bytes(), []
    for length in range(0, len(whole), 97):
        (tmp_path / "cut.mcap").write_bytes(whole[:length])
        counts.append(len(list(read_recording(tmp_path / "cut.mcap"))))
    assert counts == sorted(counts) and counts[-1] == len(list(read_recording(SAMPLE)))
    assert len(set(counts)) > 2


def test_other_formats_and_damaged_files_are_refused(tmp_path):
    whole = SAMPLE.read_bytes()
    middle = len(whole) // 3
    for content, cause in (
        (whole.replace(b"format\x01\0\0\x001", b"format\x01\0\0\x002"), "has format 2"),
        (whole.replace(b"pi0-serve", b"elsewhere"), "not recorded by pi0-serve"),
        (whole[:middle] + bytes(8) + whole[middle + 8 :], "damaged"),
        (b"some other file", "not an MCAP file"),
    ):
        (tmp_path / "file.mcap").write_bytes(content)
        with pytest.raises(PolicyError, match=cause):
            list(read_recording(tmp_path))
