"""A picture of many places in CT volumes at once, each circled in an axial and a coronal view."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from data_prep.files import atomic
from data_prep.geometry import Grid, Point
from data_prep.volume import AIR_HU, Volume, normalize

_PIXELS, _CAPTION, _COLUMNS = 112, 26, 6


@dataclass(frozen=True)
class Tile:
    volume: Volume
    center_lps_mm: Point
    diameter_mm: float
    caption: str


def draw_contact_sheet(tiles: Sequence[Tile], path: Path) -> None:
    width, height = 2 * _PIXELS + 6, _PIXELS + _CAPTION
    sheet = Image.new("RGB", (_COLUMNS * width, max(1, -(-len(tiles) // _COLUMNS)) * height))
    pen = ImageDraw.Draw(sheet)
    for index, tile in enumerate(tiles):
        left, top = index % _COLUMNS * width, index // _COLUMNS * height
        spacing = max(48.0, 2 * tile.diameter_mm) / _PIXELS
        for view, shape in enumerate(((1, _PIXELS, _PIXELS), (_PIXELS, 1, _PIXELS))):
            hu = tile.volume.resample(Grid.centered(shape, tile.center_lps_mm, spacing), fill=AIR_HU).flip(0)
            corner = (left + view * _PIXELS, top)
            sheet.paste(Image.fromarray((normalize(hu).squeeze() * 255).to(torch.uint8).cpu().numpy()), corner)
            radius = (tile.diameter_mm / 2 + 2) / spacing
            x, y = corner[0] + _PIXELS / 2, top + _PIXELS / 2
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), outline="orange")
        pen.multiline_text((left + 2, top + _PIXELS), tile.caption, spacing=1)
    with atomic(path) as temporary:
        sheet.save(temporary)
