"""The verdict, as text and as one page that needs no other file."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from lerobot_policy_pi0serve.check.examination import MOST_ERROR, Examination
from lerobot_policy_pi0serve.check.recording import Array, Recording
from pi0_client import Description
from pi0_client.frames import resize

_SHOWN_MOMENTS = 6
_PLOT_WIDTH, _PLOT_HEIGHT = 200, 100


@dataclass(frozen=True)
class Report:
    recording: Recording
    servers: list[Examination]
    differences: Array | None  # between two servers, for each joint

    @property
    def passed(self) -> bool:
        return not any(server.faults for server in self.servers)

    def table(self) -> list[list[str]]:
        """Its first row is the headings. It is empty if the first server gave no chunks."""
        first = self.servers[0]
        if first.score is None:
            return []
        columns = [
            ["Joint", *first.joints, "All"],
            ["Standing still", *(f"{error:.3g}" for error in first.score.still_error), ""],
        ]
        for server in self._comparable():
            assert server.score
            pairs = zip(server.score.error, server.score.ratios, strict=True)
            cells = [f"{error:.3g} ({ratio:.0%})" for error, ratio in pairs]
            columns.append([server.address, *cells, f"{server.score.ratio:.0%}"])
        if self.differences is not None:
            columns.append(["Between the two", *(f"{gap:.3g}" for gap in self.differences), ""])
        return [list(row) for row in zip(*columns, strict=True)]

    def text(self) -> str:
        lines = []
        if table := self.table():
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines += ["Mean error in robot units, and as a share of standing still's:", ""]
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table] + [""]
        for server in self.servers:
            lines.append(f"{'FAIL' if server.faults else 'PASS'} {server.address}")
            lines += [f"  {fault}" for fault in server.faults]
        return "\n".join(lines)

    def page(self) -> str:
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
        )
        count = len(self.servers[0].moments)
        shown = np.unique(np.linspace(0, count - 1, min(_SHOWN_MOMENTS, count), dtype=int))
        return templates.get_template("page.html").render(
            report=self,
            table=self.table(),
            most_error=MOST_ERROR,
            plotted=self._comparable(),
            moments=[self._moment(index) for index in shown],
            box=f"-2 -2 {_PLOT_WIDTH + 4} {_PLOT_HEIGHT + 4}",
        )

    def _comparable(self) -> list[Examination]:
        servers = self.servers if self.differences is not None else self.servers[:1]
        return [server for server in servers if server.score]

    def _moment(self, index: int) -> dict[str, Any]:
        first = self.servers[0]
        moment, scores = first.moments[index], [s.score for s in self._comparable() if s.score]
        plots = []
        for joint, name in enumerate(first.joints if scores else ()):
            curves = [scores[0].recorded, *(score.nearest for score in scores)]
            # One scale for all of a joint's plots, or a joint at rest would look wild.
            low = min(curve[..., joint].min() for curve in curves)
            high = max(curve[..., joint].max() for curve in curves)
            lines = [_points(curve[index, :, joint], low, high) for curve in curves]
            plots.append({"name": name, "low": low, "high": high, "lines": lines})
        images = {c: _as_the_model_sees(f, first.description) for c, f in moment.images.items()}
        return {"moment": moment, "images": images, "plots": plots}


def _points(values: Array, low: float, high: float) -> str:
    across = np.linspace(0, _PLOT_WIDTH, len(values))
    down = _PLOT_HEIGHT * (high - values) / (high - low or 1)
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True))


def _as_the_model_sees(frame: Array, description: Description) -> str:
    """A PNG file in base 64: resized by the checkpoint's rule, and centred on its square."""
    side = description.image_size
    fitted = Image.fromarray(np.rint(resize(frame, side, description.resize_rule)).astype(np.uint8))
    square, file = Image.new("RGB", (side, side)), io.BytesIO()
    square.paste(fitted, ((side - fitted.width) // 2, (side - fitted.height) // 2))
    square.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
