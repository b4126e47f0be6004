"""A GIF of the fleet's first seconds."""

from pathlib import Path

from PIL import Image, ImageDraw

from pi0_demo.cameras import from_above
from pi0_demo.world import HZ, Outcome, World

TICKS = 8 * HZ
_EVERY, _SIDE, _GAP, _COLUMNS, _MOST_ROBOTS = 3, 160, 4, 3, 9
_RESULT_TICKS = HZ // 2


def caption(outcome: Outcome) -> str:
    return outcome.name.lower().replace("_", " ")


def write_gif(path: Path, films: list[list[World]]) -> None:
    """Each film is one robot's world at every tick."""
    films = [film for film in films if film][:_MOST_ROBOTS]
    columns, step = min(len(films), _COLUMNS), _SIDE + _GAP
    size = columns * step + _GAP, -(-len(films) // columns) * step + _GAP
    frames = []
    for tick in range(0, min(max(map(len, films)), TICKS), _EVERY):
        frames.append(frame := Image.new("RGB", size, "white"))
        for index, film in enumerate(films):
            row, column = divmod(index, columns)
            recent = film[: tick + 1][-_RESULT_TICKS:]
            frame.paste(_tile(recent), (column * step + _GAP, row * step + _GAP))
    palette = frames[-1].quantize(128)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=1e3 * _EVERY / HZ, loop=0)


def _tile(recent: list[World]) -> Image.Image:
    tile = Image.fromarray(from_above(recent[-1], _SIDE)[0])
    draw = ImageDraw.Draw(tile)
    draw.text((4, _SIDE // 2 - 14), recent[-1].prompt(0), "white")
    if ended := [world for world in recent if not world.running[0]]:
        draw.text((4, _SIDE - 14), caption(Outcome(ended[-1].outcome[0])), "white")
    return tile
