"""A bundle's `inferer`: its options, and the pipeline that they make of its network and those of the other bundles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from monai.inferers import Inferer
from monai.transforms import Compose
from torch import Tensor, nn

from data_prep.volume import Volume
from nodule_cad import options
from nodule_cad.detection.calibration import JUDGES, read_calibration
from nodule_cad.detection.marks import Fusion
from nodule_cad.detection.outline_calibration import OutlineCalibration
from nodule_cad.detection.pipeline import NEEDS, Marked, Pipeline
from nodule_cad.detection.runtime import Runtime
from nodule_cad.devices import choose_device, choose_dtype
from nodule_cad.engines.loading import applied, as_meta_tensor, as_volume
from nodule_cad.store.configs import Config, build, current_config, read_config
from nodule_cad.store.layout import BUNDLES, CALIBRATION, FINDERS, PARTS, PIPELINE, find_bundle
from nodule_cad.store.networks import Networks, build_part, load_part, locate, outline_weights, own_part
from nodule_cad.store.weights import validate_finite_weights

# The last pipeline of each bundle, with what it was made from. MONAI Label builds an inferer for every request.
_ASSEMBLED: dict[Path, tuple[nn.Module, object, Pipeline]] = {}


class PipelineInferer(Inferer):
    """From a batch of one scan to its marks. `stage` is that of the bundle's own network; the pipeline's has none."""

    def __init__(
        self,
        *,
        bundle_root: object,
        mode: str,
        fusion: Fusion,
        runtime: Runtime,
        device: object,
        precision: object,
        stage: Any = None,
        search_region: str = "lungs",
        threshold: object = None,
    ) -> None:
        self.root, self.stage, self.fusion, self.runtime = locate(bundle_root), stage, fusion, runtime
        self.mode = options.one_of("mode", mode, NEEDS if stage else options.MODES)
        self.search_region = options.one_of("search_region", search_region, options.SEARCH_REGIONS)
        self.threshold = None if threshold in (None, "auto") else options.number("threshold", threshold, 0, 1)
        self.device = choose_device(device)
        self.dtype = choose_dtype(precision, self.device)
        self.outline_weights = outline_weights(self.root, current_config().get("weights"))
        self._last: tuple[nn.Module, Pipeline] | None = None

    def __call__(self, inputs: Tensor, network: nn.Module) -> list[Marked]:
        unmarked = self.unmarked(inputs, network)
        return [replace(unmarked, marks=unmarked.pipeline.marks(unmarked.search))]

    def unmarked(self, inputs: Tensor, network: nn.Module) -> Marked:
        """The scan with its lungs, but not yet searched."""
        pipeline, volume = self.pipeline(network), as_volume(inputs)
        search = pipeline.search(volume, whole=bool(getattr(inputs, "meta", {}).get("is_crop")))
        return Marked(pipeline, volume, search, [])

    def pipeline(self, network: nn.Module) -> Pipeline:
        """`network` is the bundle's `network_def`, with its weights as they are at the first call."""
        if self._last is None or self._last[0] is not network:
            state, known = self._state(network), _ASSEMBLED.get(self.root)
            if known is None or known[0] is not network or known[1] != state:
                known = _ASSEMBLED[self.root] = network, state, self._assemble(network)
            self._last = network, known[2]
        return self._last[1]

    def _state(self, network: nn.Module) -> tuple[object, ...]:
        """All that a pipeline is made from. torch counts a tensor's changes, unless it was made for inference."""
        roots = (find_bundle(name, self.root) for name in BUNDLES)
        files = [file.stat().st_mtime_ns for root in roots for file in root.glob("*/*.*")]
        settings = {**vars(self), "runtime": (type(self.runtime), vars(self.runtime)), "_last": None}
        changes = [object() if tensor.is_inference() else tensor._version for tensor in network.parameters()]
        return files, settings, changes, list(map(id, network.parameters()))

    def other_configs(self) -> dict[str, Config]:
        """Those of the networks that come from other bundles."""
        others = (part for part in PARTS if part != own_part(self.root))
        return {part: read_config(find_bundle(PARTS[part], self.root), "inference.json") for part in others}

    def _assemble(self, network: nn.Module) -> Pipeline:
        networks: dict[str, nn.Module] = {}
        stages: dict[str, Any] = {}

        def add(part: str) -> None:
            if isinstance(network, Networks) and part in FINDERS:
                networks[part], stages[part] = getattr(network, part), network.stages[part]
            elif part == own_part(self.root):
                networks[part], stages[part] = network, self.stage
            else:
                networks[part], stages[part] = build_part(part, self.root)
                load_part(networks[part], part, self.root)

        for part in NEEDS[self.mode]:
            add(part)
        if "candidate" not in networks and "determiner" in stages and stages["determiner"].hand_over == "map":
            add("candidate")
        calibration = threshold = None
        if self.mode in JUDGES:
            add("lobes")
            calibration = read_calibration(find_bundle(PIPELINE, self.root) / CALIBRATION, self.mode)
            threshold = calibration.threshold if self.threshold is None else self.threshold
        for part, module in networks.items():  # MONAI Label and a config's handlers load weights without our checks.
            validate_finite_weights(module.state_dict(), f"The {part} network")
        added = {part: _added_steps(config) for part, config in self.other_configs().items() if part in networks}
        return Pipeline(
            networks=networks,
            stages=stages,
            fusion=self.fusion,
            mode=self.mode,
            search_region=self.search_region,
            calibration=calibration,
            outline_calibration=OutlineCalibration.beside(self.outline_weights),
            threshold=threshold,
            device=self.device,
            dtype=self.dtype,
            runtime=self.runtime,
            own_preprocessing={part: steps for part, steps in added.items() if steps},
        )


class LabelDetector:
    """The `detector` that MONAI Label calls in place of the inferer. It sets `network` first."""

    def __init__(self, marks: PipelineInferer) -> None:
        self.marks, self.network = marks, nn.Module()

    def __call__(self, inputs: Tensor, use_inferer: bool = True) -> list[Marked]:
        return self.marks(inputs, self.network)


def _added_steps(config: Config) -> Callable[[Volume], Volume] | None:
    """What a bundle's `preprocessing` does after its first step, which reads the scan."""
    if len(config["preprocessing"]["transforms"]) < 2:
        return None
    return partial(_through, Compose(build(config, "preprocessing").transforms[1:]))


def _through(steps: Compose, volume: Volume) -> Volume:
    copy = Volume(volume.data.clone(), volume.grid)  # A step may work in place, and the other networks must not see it.
    return as_volume(applied(steps, {"image": as_meta_tensor(copy)})["image"])
