"""The JSON files that accompany labels: label names from nnU-Net, Decathlon and MONAI Label, and box lists."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from data_prep.annotations.tables import Sphere
from data_prep.errors import InputError
from data_prep.files import read_json_object
from data_prep.geometry import lps_from_ras


def parse_label_names(labels: object) -> dict[int, str]:
    """Parse the `labels` of a dataset.json: `{"1": name}` in Decathlon and nnU-Net v1, `{name: 1}` in nnU-Net v2.

    Where regions of nnU-Net v2 (`{name: [1, 2]}`) share a value, the region with the fewest values names it.
    """
    regions: list[tuple[str, list[Any]]] = []
    for key, value in labels.items() if isinstance(labels, dict) else ():
        name, values = (value, key) if key.isdecimal() and isinstance(value, str) else (key, value)
        regions.append((name, values if isinstance(values, list) else [values]))
    regions.sort(key=lambda region: -len(region[1]))
    return {int(value): name for name, values in regions for value in values if str(value).isdecimal() and int(value)}


def read_label_names(label_path: Path) -> dict[int, str]:
    """Return the names of a label file's values from the nnU-Net dataset or MONAI Label datastore around it, if any."""
    directory = label_path.absolute().parent
    if directory.name in ("labelsTr", "labelsTs"):
        return parse_label_names(_read_cached(directory.parent / "dataset.json").get("labels"))
    if directory.parent.name != "labels":
        return {}
    try:
        records = _read_cached(directory.parent.parent / "datastore_v2.json")["objects"].values()
        infos = (record["labels"].get(directory.name, {}).get("info", {}) for record in records)
        info: dict[str, Any] = next((info for info in infos if info.get("name") == label_path.name), {})
        return {int(entry["idx"]): str(entry["name"]) for entry in info["label_info"]}
    except (KeyError, TypeError, ValueError, AttributeError):  # Clients need not send names.
        return {}


def convert_boxes(boxes: ArrayLike) -> list[Sphere]:
    """Convert boxes, each as centre and size in LPS millimetres, to spheres."""
    return [Sphere((x, y, z), float(np.mean(size))) for x, y, z, *size in np.reshape(boxes, (-1, 6)).tolist()]


def is_markups_file(path: Path) -> bool:
    return path.suffix.lower() == ".json" and "markups" in read_json_object(path)


def read_markup_boxes(path: Path) -> list[Sphere]:
    """Read the ROIs of a 3D Slicer markups file, which is MONAI Label's format for detection labels."""
    try:
        boxes = [
            [*(lps_from_ras(roi["center"]) if roi.get("coordinateSystem") == "RAS" else roi["center"]), *roi["size"]]
            for roi in read_json_object(path)["markups"]
        ]
        return convert_boxes(np.array(boxes, float))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} has a markup without 'center' and 'size'. Mark each nodule with an ROI.") from error


def _read_cached(path: Path) -> dict[str, Any]:
    """Read a JSON object that every label of a dataset refers to."""
    return _read_version(path, path.stat().st_mtime_ns) if path.is_file() else {}


@lru_cache(maxsize=4)
def _read_version(path: Path, mtime_ns: int) -> dict[str, Any]:
    return read_json_object(path)
