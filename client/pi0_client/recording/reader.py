"""From MCAP files back to entries. It needs no index, so a file that was cut off opens too."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage
from mcap import records
from mcap.exceptions import EndOfFile, InvalidMagic
from mcap.stream_reader import StreamReader

from pi0_client.errors import PolicyError
from pi0_client.recording.entries import (
    FORMAT_VERSION,
    METADATA_NAME,
    Entry,
    Event,
    Request,
    Response,
    Source,
    Tick,
)
from pi0_proto import policy_pb2 as pb
from pi0_proto import recording_pb2

_MOST_UNANSWERED = 2048  # that are remembered; a server has at most 1,024 streams


class Exchange(NamedTuple):
    request: Request
    response: pb.InferResponse
    answered_at: int


def read_recording(path: Path) -> Iterator[Exchange | Tick | Event]:
    """A file, or a folder of them. A request whose response was not recorded is left out."""
    is_folder = path.is_dir()
    unanswered: dict[tuple[str, int], Request] = {}
    for file in sorted(path.glob("*.mcap")) if is_folder else [path]:
        if is_folder and not file.exists():  # its recorder is still running, and has deleted it
            continue
        for recorder, entry in _read_file(file):
            if isinstance(entry, Request):
                unanswered[recorder, entry.number] = entry
                if len(unanswered) > _MOST_UNANSWERED:
                    del unanswered[next(iter(unanswered))]
            elif not isinstance(entry, Response):
                yield entry
            elif request := unanswered.pop((recorder, entry.number), None):
                yield Exchange(request, entry.message, entry.at)


def _read_file(file: Path) -> Iterator[tuple[str, Entry]]:
    with file.open("rb") as stream, contextlib.suppress(EndOfFile, struct.error):
        try:
            yield from _entries(StreamReader(stream, validate_crcs=True).records, file)
        except (EndOfFile, struct.error, PolicyError, OSError):
            raise
        except InvalidMagic:
            raise PolicyError(f"{file} is not an MCAP file") from None
        except Exception as error:  # the decompressors and parsers raise many kinds
            if stream.read(1):  # otherwise, it was cut off within its last record
                raise PolicyError(f"{file} is damaged: {error}") from None


def _entries(stream: Iterator[records.McapRecord], file: Path) -> Iterator[tuple[str, Entry]]:
    recorder = None
    channels: dict[int, records.Channel] = {}
    images: dict[str, pb.Frame] = {}  # by camera; they come just before their request
    for record in stream:
        if isinstance(record, records.Metadata) and record.name == METADATA_NAME:
            if (version := record.metadata.get("format")) != FORMAT_VERSION:
                raise PolicyError(f"{file} has format {version}; this version reads format 1")
            recorder = record.metadata["recorder"]
        elif isinstance(record, records.Channel):
            channels[record.id] = record
        elif isinstance(record, records.Message):
            if recorder is None:
                raise PolicyError(f"{file} was not recorded by pi0-serve")
            channel = channels[record.channel_id]
            kind = channel.topic.rpartition("/")[2]
            if kind in ("raw", "compressed"):
                images[channel.metadata["camera"]] = _read_image(kind, record.data)
            else:
                source = Source(channel.metadata["robot"], float(channel.metadata["hz"]))
                yield recorder, _read_entry(kind, source, record, images)


def _read_image(kind: str, data: bytes) -> pb.Frame:
    if kind == "compressed":
        return pb.Frame(encoded=CompressedImage.FromString(data).data)
    image = RawImage.FromString(data)
    return pb.Frame(raw=pb.RawImage(height=image.height, width=image.width, rgb=image.data))


def _read_entry(
    kind: str, source: Source, record: records.Message, images: dict[str, pb.Frame]
) -> Entry:
    at, data = record.log_time, record.data
    if kind == "request":
        request = pb.InferRequest.FromString(data)
        for frame in request.frames:
            frame.MergeFrom(images.pop(frame.camera))
        return Request(source, at, record.sequence, request, request.ByteSize())
    if kind == "response":
        return Response(source, at, record.sequence, pb.InferResponse.FromString(data))
    if kind == "tick":
        tick = recording_pb2.Tick.FromString(data)
        state, action = np.array(tick.state, np.float32), np.array(tick.action, np.float32)
        return Tick(source, at, state, action, tick.problem)
    event = recording_pb2.Event.FromString(data)
    return Event(source, at, event.kind, event.text)
