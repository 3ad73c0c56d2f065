"""The pipeline's modes, and two parts of it that the benchmarks also run alone."""

from pathlib import Path

from nodule_cad.engines.chain import Chain, pipeline_config
from nodule_cad.options import MODES
from nodule_cad.store.configs import read_config
from nodule_cad.store.layout import PARTS, find_bundle

VARIANTS = (*MODES, "first-stage", "candidates")


def variant(name: str, precision: str = "auto", bundles: Path | None = None) -> Chain:
    """`first-stage` is `joint3d` without the false-positive head; `candidates` is the cascade's first half."""
    if name in MODES:
        return Chain.of(pipeline_config(bundles, mode=name, precision=precision))
    part = "detector" if name == "first-stage" else "candidate"
    config = read_config(find_bundle(PARTS[part], bundles), "inference.json") | {"precision": precision}
    if name == "first-stage":
        config["stage"]["second_stage"] = False
    return Chain.of(config)
