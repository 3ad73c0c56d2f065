"""What turns the determiner's map into sizes, texture and margin. It is kept beside the determiner's weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from data_prep.files import read_json_object, write_json
from nodule_cad.detection.calibration import stored_calibration
from nodule_cad.store.layout import PARTS, find_bundle
from nodule_cad.store.trained_on import TrainedOn

FORMAT_VERSION = 1
CALIBRATION_FILE = "calibration.json"


@dataclass(frozen=True)
class Rule:
    """A linear fit over some of a nodule's cues."""

    slopes: dict[str, float]
    bias: float

    def value(self, cues: Mapping[str, float]) -> float:
        return self.bias + sum(slope * cues[name] for name, slope in self.slopes.items())


@dataclass(frozen=True, kw_only=True)
class OutlineCalibration:
    """Density draws the map's rim to the nodule's edge, by the share `edge_pull`.

    The outline then has `volume_factor` times the volume of the map's core, but is at most `most_added_mm` wider.
    Two rules lengthen its axes to what readers measure. The last two hold where they are above 0.
    """

    edge_pull: float
    volume_factor: float
    most_added_mm: float
    added_to_long_mm: Rule
    added_to_short_mm: Rule
    subsolid: Rule
    spiculated: Rule | None

    @classmethod
    def beside(cls, weights: Path) -> OutlineCalibration:
        """Read the calibration in the directory of `weights`, or return the default if there is none.

        Earlier releases copied the shipped calibration into runs from scratch. Such a copy is discarded.
        """
        if not (path := weights.with_name(CALIBRATION_FILE)).exists():
            return _DEFAULT_CALIBRATION
        calibration, shipped_directory = cls._read_file(path), find_bundle(PARTS["determiner"]) / "models"
        is_inherited_in_error = (
            _is_trained_from_scratch(path.parent, shipped_directory)
            and (shipped_directory / CALIBRATION_FILE).exists()
            and calibration == cls._read_file(shipped_directory / CALIBRATION_FILE)
        )
        return _DEFAULT_CALIBRATION if is_inherited_in_error else calibration

    @staticmethod
    def get_default() -> OutlineCalibration:
        return _DEFAULT_CALIBRATION

    @classmethod
    def _read_file(cls, path: Path) -> OutlineCalibration:
        with stored_calibration(path, FORMAT_VERSION) as content:
            values = content["outlines"]
            return cls(**values | {name: Rule(**one) for name, one in values.items() if isinstance(one, dict)})

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "outlines": asdict(self)}

    def write(self, folder: Path) -> None:
        write_json(folder / CALIBRATION_FILE, self.to_json())


def _is_trained_from_scratch(weights_directory: Path, shipped_directory: Path) -> bool:
    """Check the run's config, and the patient list: weights that derive from the shipped ones inherit their list."""
    if str(read_json_object(weights_directory / "config.json").get("from_scratch")).lower() == "true":
        return True
    patients = TrainedOn.read([weights_directory]).patients
    return bool(patients) and not TrainedOn.read([shipped_directory]).patients <= patients


# For weights without a fitted calibration: no axis correction, texture from density alone, and no spiculation.
_DEFAULT_CALIBRATION = OutlineCalibration(
    edge_pull=0.3,
    volume_factor=1.06,
    most_added_mm=0.25,
    added_to_long_mm=Rule({}, 0.0),
    added_to_short_mm=Rule({}, 0.0),
    subsolid=Rule({"median": -17.67, "densest": -6.02, "smallness": -6.92}, -3.6),
    spiculated=None,
)
