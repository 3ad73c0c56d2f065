"""Where the bundles are. Importing this module is instant."""

import hashlib
from pathlib import Path

from data_prep.errors import InputError
from data_prep.files import read_json, read_json_object

PIPELINE = "lung_nodule_pipeline"
PARTS = {
    "lung": "lung_parenchyma_segmentation",
    "candidate": "nodule_candidate_segmentation",
    "determiner": "nodule_determiner_segmentation",
    "detector": "nodule_3d_detection",
    "lobes": "lung_lobe_segmentation",
}
CASCADE = ("lung", "candidate", "determiner")
FINDERS = (*CASCADE, "detector")  # The networks that find nodules. The pipeline's checkpoint holds these four.
BUNDLES = (*PARTS.values(), PIPELINE)
PACKAGES = ("custom_nets", "data_prep", "nodule_cad")
CODE_ROOT = Path(__file__).resolve().parents[2]
JOBS = ("inference.json", "train.json", "evaluate.json")  # The other configs are overlays.
WEIGHTS, CALIBRATION = "models/model.pt", "models/calibration.json"
RANGES = "models/int8_ranges.json"  # In the pipeline's bundle.


def shipped_bundles() -> Path:
    """The folder of bundles that came with this code, in a wheel, a checkout or a zip."""
    in_wheel = CODE_ROOT / "nodule_cad" / "_bundles"
    return in_wheel if in_wheel.is_dir() else CODE_ROOT / "bundles"


def bundle_name(root: Path) -> str:
    try:
        return str(read_json(root / "configs" / "metadata.json")["name"])
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{root} is not a bundle: it has no configs/metadata.json. Check bundle_root.") from error


def is_bundle(root: Path, name: str) -> bool:
    return read_json_object(root / "configs" / "metadata.json").get("name") == name


def find_bundle(name: str, near: Path | None = None) -> Path:
    """The bundle `near` itself, one packed inside it, or one beside it. `near` may also be a folder of bundles."""
    is_shipped = near is None
    near = (near or (CODE_ROOT if (CODE_ROOT / "configs").is_dir() else shipped_bundles())).resolve()
    has_configs = (near / "configs").is_dir()
    if has_configs and bundle_name(near) == name:
        return near
    for root in (near / "bundles" / name, (near.parent if has_configs else near) / name):
        if (root / "configs").is_dir():
            return root
    is_alone = has_configs and bundle_name(near) != PIPELINE  # One network's folder, copied away from the others.
    if not is_shipped and (is_alone or name == PARTS["lobes"]):  # A folder of bundles need not have the lobes'.
        return find_bundle(name)
    raise InputError(f"The bundle {name} is not in or beside {near}. Keep the bundles in one folder.")


def code_files(root: Path) -> list[Path]:
    files = (path for package in PACKAGES for path in (root / package).rglob("*"))
    wanted = (path for path in files if path.suffix in (".py", ".html", ".css", ".js") or path.name == "py.typed")
    return sorted(path for path in wanted if "_bundles" not in path.relative_to(root).parts)


def code_hash(root: Path = CODE_ROOT) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in code_files(root))).hexdigest()[:16]


def check_code(bundle_root: Path) -> None:
    """A zip brings its own code, but Python keeps the first copy that it imported."""
    own = bundle_root.resolve()
    if (own / "nodule_cad").is_dir() and own != CODE_ROOT and code_hash(own) != code_hash():
        raise InputError(
            f"{own} holds another version of the nodule-cad code than the one already loaded from {CODE_ROOT}. "
            "Run it in a process of its own, or pack all bundles from one version."
        )
