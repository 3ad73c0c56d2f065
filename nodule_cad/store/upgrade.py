"""Bringing the config files of a bundle folder from an earlier release up to date."""

import json
from pathlib import Path

from data_prep.files import atomic, read_json
from nodule_cad.store.layout import JOBS, bundle_name, find_bundle
from nodule_cad.store.migration import migrated


def upgraded_configs(root: Path) -> dict[str, bytes]:
    """The files of its `configs` folder that change, by name. The overlays that came with it are the shipped ones."""
    stored = {name: read_json(root / "configs" / name) for name in JOBS}
    new = {name: migrated(config, root) for name, config in stored.items()}
    if new == stored:
        return {}
    shipped = find_bundle(bundle_name(root)) / "configs"
    files = {path.name: path.read_bytes() for path in shipped.glob("*.json") if path.name not in JOBS}
    metadata, own = json.loads(files["metadata.json"]), read_json(root / "configs" / "metadata.json")
    new["metadata.json"] = own | {key: metadata[key] for key in ("required_packages_version", "network_data_format")}
    return files | {name: (json.dumps(config, indent=2) + "\n").encode() for name, config in new.items()}


def upgrade_in_place(root: Path) -> None:
    """For MONAI Label and the export commands, which read the files themselves."""
    for name, content in upgraded_configs(root).items():
        with atomic(root / "configs" / name) as temporary:
            temporary.write_bytes(content)
