"""The networks, each with the weights and the stage of its own bundle."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from torch import Tensor, nn

from custom_nets.cascade.chain import Cascade
from nodule_cad import options
from nodule_cad.store.configs import build, read_config, running_workflow
from nodule_cad.store.layout import (
    CASCADE,
    FINDERS,
    PARTS,
    PIPELINE,
    WEIGHTS,
    bundle_name,
    check_code,
    find_bundle,
    is_bundle,
)
from nodule_cad.store.trained_on import TrainedOn
from nodule_cad.store.weights import load_weights, part_of, read_weights


class Networks(Cascade):
    """The pipeline's `network_def`: the cascade, and beside it the 3D detector."""

    def __init__(self, networks: dict[str, Any], stages: dict[str, Any]) -> None:
        super().__init__(networks["lung"], networks["candidate"], networks["determiner"])
        self.detector, self.stages = networks["detector"], stages

    @classmethod
    def of(cls, root: Path, paper: object = False, dense: Sequence[str] | None = None) -> Networks:
        """With `paper`, the cascade has the printed sizes. `dense` names further networks that get dense links."""
        overlays = cascade_overlays(paper, dense)
        built = {part: build_part(part, root, overlays.get(part, ())) for part in FINDERS}
        return cls({part: pair[0] for part, pair in built.items()}, {part: pair[1] for part, pair in built.items()})

    def forward(self, image: Tensor) -> Tensor:
        """The nodule logits of the paper's chain, for all of a volume [batch, 1, depth, height, width] at 1 mm."""
        return self.maps(image[:, 0], self.stages["lung"].step_mm, "map")[2][:, :1]


def locate(bundle_root: object) -> Path:
    """`bundle_root`, or else the bundle whose config is running, or else the pipeline that came with the code."""
    if bundle_root is not None:
        root = options.path("bundle_root", bundle_root)
    elif workflow := running_workflow():
        root = workflow.config_root_path.resolve().parent
    else:
        root = find_bundle(PIPELINE)
    check_code(root)
    return root


def own_part(root: Path) -> str | None:
    """Which network a bundle is for; None for the pipeline."""
    name = bundle_name(root)
    return next((part for part, bundle in PARTS.items() if bundle == name), None)


def build_part(part: str, root: Path, overlays: Sequence[str] = ()) -> tuple[nn.Module, Any]:
    """A network without weights, and its stage."""
    config = read_config(find_bundle(PARTS[part], root), "inference.json", *overlays)
    parser = ConfigParser({name: config[name] for name in ("network_def", "stage")})
    return build(parser, "network_def"), build(parser, "stage")


def cascade_overlays(paper: object, dense: Sequence[str] | None) -> dict[str, list[str]]:
    sizes = ["paper.json"] if options.flag("paper", paper) else []
    linked = options.some_of("dense", dense, CASCADE[1:]) if dense else ()
    return {part: sizes + ["dense.json"] * (part in linked) for part in CASCADE}


def weights_file(part: str, root: Path) -> tuple[Path, bool]:
    """Its own bundle's checkpoint, and False. In the pipeline's zip, the checkpoint of all four, and True."""
    own = find_bundle(PARTS[part], root) / WEIGHTS
    shared = own.parents[3:4] and own.parents[3] / WEIGHTS
    if (
        part in FINDERS
        and not own.exists()
        and shared
        and shared.exists()
        and bundle_name(shared.parents[1]) == PIPELINE
    ):
        return shared, True
    return own, False


def outline_weights(root: Path, weights: object) -> Path:
    """Where the determiner's weights lie, with their calibration: in its bundle, unless `weights` take their place."""
    if weights is not None and own_part(root) in ("determiner", None):
        path = options.path("weights", weights)
        if not is_bundle(root := path.resolve().parent.parent, PIPELINE) or path.resolve() != root / WEIGHTS:
            return path  # Only the checkpoint of a pipeline's zip has the probability calibration beside it.
    return find_bundle(PARTS["determiner"], root) / WEIGHTS


def load_part(network: nn.Module, part: str, root: Path) -> TrainedOn:
    path, shared = weights_file(part, root)
    state = read_weights(path)
    load_weights(network, part_of(state, part) if shared else state, path)
    return TrainedOn.read([path.parent])


def load_trained(network: nn.Module, bundle_root: object, weights: object = None) -> TrainedOn:
    """Fill a bundle's `network_def` from the file `weights`, or else with the bundle's own."""
    if weights is not None:
        path = options.path("weights", weights)
        load_weights(network, read_weights(path), path)
        return TrainedOn.read([path.parent])
    root = locate(bundle_root)
    if part := own_part(root):
        return load_part(network, part, root)
    return TrainedOn.union(load_part(getattr(network, part), part, root) for part in FINDERS)


def trained(network: nn.Module, bundle_root: object, weights: object = None) -> nn.Module:
    load_trained(network, bundle_root, weights)
    return network


def seen_by_pipeline(root: Path) -> TrainedOn:
    """Whom any of the four networks was trained on. It also proves that their weights load."""
    return load_trained(Networks.of(root), root)
