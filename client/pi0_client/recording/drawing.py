"""One robot's stretch of a recording as a picture: frames above, and a graph for each joint."""

import io
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from pi0_client.errors import PolicyError
from pi0_client.recording.entries import Event, Source, Tick
from pi0_client.recording.reader import Exchange
from pi0_client.wire.replies import Description
from pi0_proto import policy_pb2 as pb

_FRAME_COLUMNS, _THUMBNAIL = 8, (224, 224)
_USUAL_HZ = 50


class _Plan(NamedTuple):
    at: int
    starts_at: int  # a robot at rest executes row 0 only once the chunk has come
    state: NDArray[Any]
    recorded: NDArray[Any]  # [horizon, action_dim]
    replayed: NDArray[Any] | None


class Drawing:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._source: Source | None = None
        self._plans: list[_Plan] = []
        self._ticks: list[Tick] = []
        self._events: list[Event] = []
        # Of every `_stride`th request, so that a long stretch takes no more memory.
        self._views: list[tuple[int, dict[str, Image.Image]]] = []
        self._stride = 1

    def add(self, entry: Tick | Event) -> None:
        self._ticks.append(entry) if isinstance(entry, Tick) else self._events.append(entry)

    def add_plan(
        self, exchange: Exchange, recorded: NDArray[Any], replayed: NDArray[Any] | None
    ) -> None:
        request = exchange.request
        if self._source and self._source.robot != request.source.robot:
            raise PolicyError("the recording has several robots; choose one to draw, with --robot")
        self._source = request.source
        if len(self._plans) % self._stride == 0:
            frames = {frame.camera: _thumbnail(frame) for frame in request.message.frames}
            self._views.append((request.at, frames))
        if len(self._views) > _FRAME_COLUMNS:
            self._views, self._stride = self._views[::2], 2 * self._stride
        starts_at = request.at if request.message.HasField("leftover") else exchange.answered_at
        self._plans.append(
            _Plan(request.at, starts_at, np.array(request.message.state), recorded, replayed)
        )

    def save(self, description: Description) -> None:
        if self._source is None:
            return
        cameras = sorted({camera for _, frames in self._views for camera in frames})
        joints = max(plan.recorded.shape[1] for plan in self._plans)
        names = description.action_names if len(description.action_names) == joints else ()
        started = datetime.fromtimestamp(self._plans[0].at / 1e9).astimezone()
        with matplotlib.rc_context({"text.parse_math": False}):  # a name may have dollar signs
            figure = Figure((16, 1 + 2 * len(cameras) + 1.5 * joints), layout="constrained")
            figure.suptitle(f"{self._source.robot!r}, from {started:%Y-%m-%d %H:%M:%S %Z}")
            heights = 2 * len(cameras), 1.5 * joints
            above, below = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
            self._draw_frames(
                above.subplots(len(cameras), len(self._views), squeeze=False), cameras
            )
            graphs = below.subplots(joints, sharex=True, squeeze=False)[:, 0]
            for joint, graph in enumerate(graphs):
                self._draw_joint(graph, joint, self._source)
                graph.set_ylabel(names[joint] if names else f"joint {joint}")
            graphs[-1].set_xlabel("seconds")
            lines, labels = graphs[0].get_legend_handles_labels()
            legend = dict(zip(labels, lines, strict=True))
            below.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=4)
            figure.savefig(self._file)

    def _seconds(self, at: int) -> float:
        return (at - self._plans[0].at) / 1e9

    def _draw_frames(self, grid: NDArray[Any], cameras: list[str]) -> None:
        for column, (at, frames) in zip(grid.T, self._views, strict=True):
            for cell, camera in zip(column, cameras, strict=True):
                cell.set_axis_off()
                if camera in frames:
                    cell.imshow(frames[camera])
                    cell.set_title(
                        f"{camera.rpartition('.')[2]}, {self._seconds(at):.1f} s", size=9
                    )

    def _draw_joint(self, graph: Axes, joint: int, source: Source) -> None:
        for plan in self._plans:
            for label, chunk, style in (
                ("planned", plan.recorded, "C0-"),
                ("replayed", plan.replayed, "C3:"),
            ):
                if chunk is not None and joint < chunk.shape[1]:
                    times = self._seconds(plan.starts_at) + np.arange(len(chunk)) / (
                        source.hz or _USUAL_HZ
                    )
                    graph.plot(times, chunk[:, joint], style, linewidth=1, alpha=0.7, label=label)
        ticks = [tick for tick in self._ticks if tick.source.robot == source.robot]
        for label, values, style in (
            ("state", [(each.at, each.state) for each in ticks or self._plans], "C2-"),
            ("executed", [(tick.at, tick.action) for tick in ticks], "k."),
        ):
            if points := [(self._seconds(at), v[joint]) for at, v in values if joint < len(v)]:
                graph.plot(*np.transpose(points), style, markersize=2, label=label)
        for event in self._events:
            if event.source.robot == source.robot or event.kind == "gap":
                graph.axvline(at := self._seconds(event.at), color="grey", linewidth=0.5)
                if joint == 0:
                    where = graph.get_xaxis_transform()
                    graph.text(at, 0.98, event.kind, transform=where, rotation=90, va="top", size=8)


def _thumbnail(frame: pb.Frame) -> Image.Image:
    if frame.HasField("raw"):
        image = Image.frombytes("RGB", (frame.raw.width, frame.raw.height), frame.raw.rgb)
    else:
        image = Image.open(io.BytesIO(frame.encoded), formats=("JPEG", "PNG")).convert("RGB")
    image.thumbnail(_THUMBNAIL)
    return image
