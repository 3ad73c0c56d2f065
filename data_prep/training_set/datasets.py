"""Datasets that pair their own images and labels: Decathlon lists and nnU-Net's raw layout."""

import re
from pathlib import Path
from typing import Any

from data_prep.annotations.label_metadata import parse_label_names
from data_prep.annotations.unused import report_unused
from data_prep.errors import InputError, some
from data_prep.files import read_json
from data_prep.reading.volume_files import volume_name
from data_prep.training_set.jobs import Job, job_for_item
from data_prep.training_set.label_matching import find_label_files

_SECTIONS = {
    "training": "train",
    "train": "train",
    "validation": "dev",
    "val": "dev",
    "test": "test",
    "testing": "test",
}


def is_nnunet_dataset(directory: Path) -> bool:
    return (directory / "imagesTr").is_dir() and (directory / "labelsTr").is_dir()


def read_dataset(path: Path) -> list[Job]:
    """Return a job for each labelled image of a JSON list, or of a directory with `imagesTr` and `labelsTr`.

    A job's `split` is set only if the dataset decides it.
    """
    list_path = path / "dataset.json" if path.is_dir() else path
    try:
        content = read_json(list_path) if list_path.exists() or list_path == path else {}
        return _read_jobs({"training": content} if isinstance(content, list) else content, list_path)
    except InputError:
        raise
    except (OSError, ValueError, AttributeError, LookupError, TypeError) as error:
        raise InputError(f"{list_path} is not a Decathlon list with 'image' and 'label' under 'training'.") from error


def _read_jobs(content: dict[str, Any], list_path: Path) -> list[Job]:
    directory, channel = list_path.parent, _find_ct_channel(content, list_path)
    sections = {split: content[name] for name, split in _SECTIONS.items() if isinstance(content.get(name), list)}
    if not sections.get("train") and isinstance(content.get("dataset"), dict):
        sections["train"] = [{**case, "image": case["images"]} for case in content["dataset"].values()]
    elif not sections.get("train") and is_nnunet_dataset(directory):
        sections |= {"train": _list_nnunet_cases(directory, "Tr", channel)}
        sections |= {"test": _list_nnunet_cases(directory, "Ts", channel)}
    if not any(sections.values()):
        raise KeyError("training")
    listed_images: set[Path] = set()
    jobs, unused, label_names = [], [], parse_label_names(content.get("labels"))
    for split, items in sections.items():
        for item in ({"image": item} if isinstance(item, str) else item for item in items):
            image = _resolve_image(directory, item["image"], channel)
            has_label = "box" in item or isinstance(item.get("label"), str | Path)
            if split == "test" and (not has_label or image in listed_images):  # Some lists repeat their validation set.
                unused.append(image.name)
                continue
            if not has_label:
                raise InputError(f"{directory / image} has no label. Give one for each training scan.")
            listed_images.add(image)
            job = job_for_item({**item, "image": image}, directory)
            job.split = split if split != "train" or sections.get("dev") else ""
            job.label_names = label_names or job.label_names
            jobs.append(job)
    if unused:
        report_unused(f"{directory}: test scans without a label, or listed twice, are left out: {some(unused)}.")
    return jobs


def _find_ct_channel(content: dict[str, Any], list_path: Path) -> int:
    channels = content.get("channel_names") or content.get("modality")
    if not isinstance(channels, dict) or len(channels) < 2:
        return 0
    ct_channels = [int(index) for index, name in channels.items() if str(name).upper().startswith("CT")]
    if len(ct_channels) != 1:
        raise InputError(f"{list_path} has {len(ct_channels)} channels named CT. Name exactly one channel 'CT'.")
    return ct_channels[0]


def _resolve_image(directory: Path, image: str | Path | list[str], channel: int) -> Path:
    """Return the path relative to `directory`. nnU-Net v1 lists `case.nii.gz` for the file `case_0000.nii.gz`."""
    path = Path(image[channel] if isinstance(image, list) else image)
    if (name := volume_name(path)) and not (directory / path).exists():
        with_channel = path.with_name(f"{name}_{channel:04}{path.name.removeprefix(name)}")
        return with_channel if (directory / with_channel).exists() else path
    return path


def _list_nnunet_cases(directory: Path, subset: str, channel: int) -> list[dict[str, Path | None]]:
    """List the images of one channel in `images{subset}`, each with its label in `labels{subset}` or None."""
    images = _list_volumes(directory, f"images{subset}")
    labels = _list_volumes(directory, f"labels{subset}")
    cases = []
    for name, image in images.items():
        match = None if name in labels else re.fullmatch(r"(.+)_(\d{4})", name)
        if not match or int(match[2]) == channel or f"{match[1]}_{channel:04}" not in images:
            cases.append({"image": image, "label": labels.pop(match[1] if match else name, None)})
    if labels:
        report_unused(
            f"{directory}: label files that match no scan are unused: {some(list(map(str, labels.values())))}."
        )
    return cases


def _list_volumes(directory: Path, subdirectory: str) -> dict[str, Path]:
    volumes: dict[str, Path] = {}
    for path in find_label_files(directory / subdirectory):
        relative_path = path.relative_to(directory)
        if (other := volumes.setdefault(volume_name(path) or "", relative_path)) != relative_path:
            raise InputError(f"{directory / other} and {path} have the same case name. Remove or rename one.")
    return volumes
