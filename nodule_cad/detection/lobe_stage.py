"""Dividing the lungs into their lobes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from custom_nets import LobeUNet
from data_prep.geometry import Grid
from data_prep.lung_codes import LEFT
from data_prep.volume import Volume
from nodule_cad import options
from nodule_cad.detection.finite import FiniteCheck
from nodule_cad.detection.lobe_map import DividedLung, Lobes
from nodule_cad.detection.lung_mask import Lungs
from nodule_cad.detection.runtime import Loaded


@dataclass(frozen=True, kw_only=True)
class LobeStage:
    """A place's lobe is sure from `sure_from_mm` off a fissure, if the network gives it `sure_from_probability`.

    The horizontal fissure is often not to be seen, but it is nearly flat. So what speaks for the upper or the middle
    lobe is averaged over `flat_over_mm` in each axial plane.
    """

    step_mm: int
    flat_over_mm: float
    sure_from_mm: float
    sure_from_probability: float

    def __post_init__(self) -> None:
        options.whole_number("step_mm", self.step_mm)
        options.number("flat_over_mm", self.flat_over_mm, 0.1, 1000)
        options.number("sure_from_mm", self.sure_from_mm, 0, 1000)
        options.number("sure_from_probability", self.sure_from_probability, 0, 1)

    def __call__(self, network: Loaded[LobeUNet], view: Volume, lungs: Lungs) -> Lobes:
        """`view` is the networks' input at 1 mm."""
        check = FiniteCheck("lobes")
        parts = {
            side: self._divide(network, view.crop(view.grid.box_around(bounds)), lungs, side, check)
            for side, bounds in lungs.bounds_by_side.items()
        }
        logits = check.transfer_to_host(*(check.record(logits.data) for logits, _ in parts.values()))
        divided = {
            side: DividedLung(part.grid, values.numpy(), inside.numpy())
            for (side, (part, inside)), values in zip(parts.items(), logits, strict=True)
        }
        return Lobes(divided, self.sure_from_mm, self.sure_from_probability)

    def _divide(
        self, network: Loaded[LobeUNet], view: Volume, lungs: Lungs, side: int, check: FiniteCheck
    ) -> tuple[Volume, Tensor]:
        """The three lobes' logits on the device, and the lung on the host."""
        step = self.step_mm
        image = F.avg_pool3d(view.data[None].float(), step, ceil_mode=True)[0]
        grid = Grid.axial(image.shape, view.grid.lps_from_kji([(step - 1) / 2] * 3), step)
        sign = -1 if side == LEFT else 1
        inside = lungs.field.resample(grid, fill=0) * sign > 0.5
        padding = [n for size in reversed(grid.shape) for n in (0, -size % network.module.multiple)]
        both = F.pad(torch.stack([image, inside.to(image.device) * float(sign)]).to(view.data.dtype), padding)[None]
        if side == LEFT:
            logits = check.record(network.run(both.flip(-1))).flip(-1)
        else:
            logits = check.record(network.run(both)).float()
            logits = _flattened(logits, both[:, 1, ::2, ::2, ::2], self.flat_over_mm / (2 * step))
        fine = F.interpolate(logits.float(), scale_factor=2, mode="trilinear")[0]
        depth, height, width = grid.shape
        return Volume(fine[:, :depth, :height, :width], grid), inside


def _flattened(logits: Tensor, lung: Tensor, sigma: float) -> Tensor:
    """With a smooth border between the upper and the middle lobe. The lower lobe stays as it is."""
    upper, middle, lower = logits.unbind(1)
    either = upper.maximum(middle)
    counted = lung.float() * (either > lower) + 1e-6
    rows, columns = (torch.arange(size, device=logits.device) / sigma for size in logits.shape[-2:])
    down, across = (torch.exp(-((line[:, None] - line) ** 2) / 2) for line in (rows, columns))
    lead = (down @ ((upper - middle) * counted) @ across) / (down @ counted @ across)
    return torch.stack([either + lead.clamp(max=0), either - lead.clamp(min=0), lower], dim=1)
