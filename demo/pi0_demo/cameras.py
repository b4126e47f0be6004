"""The two cameras: one above the table, and one that rides on the gripper."""

import numpy as np

from pi0_demo import world as w
from pi0_demo.world import Array, World

SIDE = 32
_WRIST_VIEW = 0.4  # of the table's width

_TABLE, _BELT, _WALL, _TRAY = (132, 128, 120), (92, 94, 100), (24, 24, 28), (190, 170, 110)
_PUCKS, _FINGER = ((240, 50, 45), (40, 215, 70), (50, 100, 255)), (250, 250, 250)


def photograph(world: World) -> dict[str, Array]:
    """By camera: [episodes, SIDE, SIDE, 3]."""
    return {
        "top": from_above(world, SIDE),
        "wrist": _render(world, world.gripper, _WRIST_VIEW, SIDE),
    }


def from_above(world: World, side: int) -> Array:
    return _render(world, np.full((len(world), 2), 0.5), 1.0, side)


def _render(world: World, centres: Array, view: float, side: int) -> Array:
    """Edges are antialiased, so that a few pixels still place a puck closely."""
    pixel = view / side
    offsets = (np.arange(side) + 0.5) * pixel - view / 2
    x = (centres[:, 0, None, None] + offsets).astype(np.float32)
    y = (centres[:, 1, None, None] - offsets[:, None]).astype(np.float32)
    planes = np.empty((3, len(world), side, side), np.float32)
    planes.T[:] = _TABLE

    def paint(colour: tuple[int, int, int], outside_by: Array) -> None:
        cover = (0.5 - outside_by / pixel).clip(0, 1)
        for plane, value in zip(planes, colour, strict=True):
            plane += (value - plane) * cover

    def disc(colour: tuple[int, int, int], centre: Array, radius: float) -> None:
        at_x, at_y = centre.astype(np.float32).T[..., None, None]
        paint(colour, np.sqrt((x - at_x) ** 2 + (y - at_y) ** 2) - radius)

    paint(_BELT, w.BELT_EDGE - y)
    (wall_x, wall_y), (half_width, half_height) = w.WALL_CENTRE, w.WALL_HALF_SIZE
    paint(_WALL, np.maximum(abs(x - wall_x) - half_width, abs(y - wall_y) - half_height))
    disc(_TRAY, np.array([w.TRAY_CENTRE]), w.TRAY_RADIUS)
    for index, colour in enumerate(_PUCKS):
        disc(colour, world.pucks[:, index], w.PUCK_RADIUS)
    half_gap = np.outer(
        0.015 + 0.035 * np.minimum(world.opening / w.PUCK_OPENING, 1 + world.opening / 2), (1, 0)
    )
    for finger in (world.gripper - half_gap, world.gripper + half_gap):
        disc(_FINGER, finger, 0.014)
    return np.ascontiguousarray(np.moveaxis((planes + 0.5).astype(np.uint8), 0, -1))
