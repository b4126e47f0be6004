"""From entries to a series of MCAP files, each of which opens by itself."""

import contextlib
import time
import uuid
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage
from google.protobuf.message import Message
from mcap.writer import Writer as McapWriter
from mcap_protobuf.schema import register_schema

from pi0_client.frames import as_pixels
from pi0_client.recording.entries import (
    FORMAT_VERSION,
    METADATA_NAME,
    Entry,
    Request,
    Response,
    Source,
    Tick,
)
from pi0_client.recording.folder import Folder
from pi0_client.wire.requests import write_frame
from pi0_proto import policy_pb2 as pb
from pi0_proto import recording_pb2

_FILE_SECONDS = 60.0  # then it gets its index, which viewers need to seek
_MOST_CHANNELS = 10_000  # their ids have 16 bits
# Generous sizes of what MCAP adds: schemas and indexes, and a message's header and channel.
_FILE_OVERHEAD, _MESSAGE_OVERHEAD, _CHANNEL_OVERHEAD = 200_000, 100, 3000

# The end of its topic, what its channel says of it, and the message itself.
_Part = tuple[str, dict[str, str], Message]


class Writer:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._recorder_id = uuid.uuid4().hex  # requests' numbers are unique within it
        self._file: _File | None = None

    def write(self, entry: Entry) -> bool:
        """False if the entry is too large to keep."""
        parts = _parts(entry)
        size = sum(message.ByteSize() + _MESSAGE_OVERHEAD for _, _, message in parts)
        if size > self._folder.limit // 2:
            return False
        if self._file and not self._file.has_room_for(size + len(parts) * _CHANNEL_OVERHEAD):
            self.flush(finish=True)
        if self._file is None:
            room = max(self._folder.file_size, size + len(parts) * _CHANNEL_OVERHEAD)
            self._file = _File(self._folder.new_file(room + _FILE_OVERHEAD), room)
            self._file.start(self._recorder_id)
        number = entry.number if isinstance(entry, Request | Response) else 0
        for part in parts:
            self._file.add(entry.source, entry.at, number, part)
        return True

    def flush(self, finish: bool = False) -> None:
        """What has been flushed outlives a SIGKILL."""
        if file := self._file:
            file.flush()
            if finish or time.monotonic() - file.opened_at > _FILE_SECONDS:
                file.finish()
                self._file = None

    def abandon_file(self) -> None:
        """After an error. The next entry starts another file."""
        if file := self._file:
            self._file = None
            file.abandon()


class _File:
    def __init__(self, stream: BinaryIO, room: int) -> None:
        self._stream, self._room, self._mcap = stream, room, McapWriter(stream)
        self._schemas: dict[type[Message], int] = {}
        self._channels: dict[tuple[Source, str], int] = {}
        self._has_flushed = False
        self.opened_at = time.monotonic()

    def start(self, recorder_id: str) -> None:
        self._mcap.start()
        self._mcap.add_metadata(METADATA_NAME, {"format": FORMAT_VERSION, "recorder": recorder_id})

    def has_room_for(self, size: int) -> bool:
        return size <= self._room and len(self._channels) < _MOST_CHANNELS

    def add(self, source: Source, at: int, number: int, part: _Part) -> None:
        topic, details, message = part
        if (kind := type(message)) not in self._schemas:
            self._schemas[kind] = register_schema(self._mcap, kind)
        if (source, topic) not in self._channels:
            self._room -= _CHANNEL_OVERHEAD
            self._channels[source, topic] = self._mcap.register_channel(
                f"/{quote(source.robot, safe='')}/{topic}",
                "protobuf",
                self._schemas[kind],
                {"robot": source.robot, "hz": str(source.hz), **details},
            )
        data = message.SerializeToString()
        self._room -= len(data) + _MESSAGE_OVERHEAD
        self._mcap.add_message(self._channels[source, topic], at, data, at, number)

    def flush(self) -> None:
        self._mcap.flush()  # type: ignore[no-untyped-call]
        self._has_flushed = True

    def finish(self) -> None:
        self._mcap.finish()  # type: ignore[no-untyped-call]
        self._stream.close()

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.close()
        if not self._has_flushed:  # or a full disk would collect a stub for each try
            with contextlib.suppress(OSError):
                Path(self._stream.name).unlink()


def _parts(entry: Entry) -> list[_Part]:
    if isinstance(entry, Request):
        return _request_parts(entry)
    if isinstance(entry, Response):
        return [("response", {}, entry.message)]
    if isinstance(entry, Tick):
        state, action, problem = entry.state.tolist(), entry.action.tolist(), entry.problem
        return [("tick", {}, recording_pb2.Tick(state=state, action=action, problem=problem))]
    text = entry.text.encode(errors="backslashreplace").decode()
    return [("event", {}, recording_pb2.Event(kind=entry.kind, text=text))]


def _request_parts(entry: Request) -> list[_Part]:
    """Its images, in schemas that viewers know, and then the request without them."""
    request, parts = pb.InferRequest(), list[_Part]()
    request.CopyFrom(entry.message)
    for frame in request.frames:
        if (array := entry.arrays.get(frame.camera)) is not None:
            write_frame(frame, as_pixels(array, frame.camera))
        image: RawImage | CompressedImage
        if frame.HasField("raw"):
            raw, style = frame.raw, "raw"
            image = RawImage(
                height=raw.height,
                width=raw.width,
                step=3 * raw.width,
                encoding="rgb8",
                data=raw.rgb,
            )
        else:
            data, style = frame.encoded, "compressed"
            image = CompressedImage(format="png" if data[1:4] == b"PNG" else "jpeg", data=data)
        image.frame_id = frame.camera
        image.timestamp.FromNanoseconds(entry.at)
        frame.ClearField("image")
        topic = f"camera/{quote(frame.camera, safe='')}/{style}"
        parts.append((topic, {"camera": frame.camera}, image))
    return [*parts, ("request", {}, request)]
