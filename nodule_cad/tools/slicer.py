"""Reading our markups after 3D Slicer has saved them. A kept point is accepted, and a deleted one is rejected."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from data_prep.annotations.ids import match_ids
from data_prep.errors import InputError
from data_prep.files import read_json
from data_prep.geometry import Point, as_point, lps_from_ras
from nodule_cad.clinical.wishes import Wish, select_finding_at
from nodule_cad.store.results import Result
from nodule_cad.writers.markups import hash_positions, hash_result
from nodule_cad.writers.scan_folder import FILES, ScanFolder

_SCAN_STAMP = re.compile(r"\. \[(.+?) ([0-9a-f]{8})\](?: \[result |$)")
_RESULT_STAMP = re.compile(r"\[result ([0-9a-f]{8})\]")


@dataclass(frozen=True)
class EditedMarkups:
    """A point list, with the evidence of which result it was written for.

    Attributes:
        scan_stamps: The (seriesuid, `hash_positions`) pairs in its descriptions.
        result_hashes: The `hash_result` values in its label format and descriptions. Version 0.1 wrote none.
    """

    path: Path
    positions_lps_mm: list[Point]
    scan_stamps: set[tuple[str, str]]
    result_hashes: set[str]

    @classmethod
    def read(cls, path: Path) -> EditedMarkups:
        try:
            (markup,) = (markup for markup in read_json(path)["markups"] if markup["type"] == "Fiducial")
            convert = {"LPS": as_point, "RAS": lambda point: as_point(lps_from_ras(point))}[markup["coordinateSystem"]]
            points = markup.get("controlPoints", ())
            defined = (point for point in points if point.get("positionStatus", "defined") == "defined")
            positions = [convert(point["position"]) for point in defined]
            texts = [markup.get("labelFormat", ""), *(item.get("description", "") for item in (markup, *points))]
            scan_stamps = {(stamp[1], stamp[2]) for stamp in map(_SCAN_STAMP.search, texts) if stamp}
            result_hashes = {stamp[1] for stamp in map(_RESULT_STAMP.search, texts) if stamp}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not one point list of 3D Slicer. Save the list as .mrk.json.") from error
        return cls(path, positions, scan_stamps, result_hashes)

    def find_scan_id(self, requested_id: str | None, scan_ids: Collection[str]) -> str:
        """Identify the scan by the stamps, else by the file's directory. `requested_id` must agree with them."""
        directory_name = self.path.resolve().parent.name
        candidates = {scan_id for scan_id, _ in self.scan_stamps}
        if not candidates and directory_name in scan_ids:
            candidates.add(directory_name)
        if requested_id:
            candidates.add(match_ids([requested_id], scan_ids).get(requested_id, requested_id))
        if len(candidates) > 1:
            names = " and ".join(sorted(candidates))
            raise InputError(f"{self.path} belongs to another scan: it refers to {names}. Give each scan its own file.")
        if not candidates:
            raise InputError(f"{self.path} does not say which scan it is of. Name its seriesuid with --scan.")
        return candidates.pop()

    def get_wishes(self, result: Result) -> list[Wish]:
        """Return the corrections that make `result` equal this list.

        Raises:
            InputError: The list would change a result that it was not written for.
        """
        kept = [select_finding_at(position, result.findings) for position in self.positions_lps_mm]
        deleted = [finding for finding in result.findings if finding not in kept]
        is_outdated = bool(
            self.result_hashes - {hash_result(result)}
            or {code for _, code in self.scan_stamps} - {hash_positions(result)}
        )
        is_applied = result.is_corrected and not deleted and all(finding and finding.review for finding in kept)
        if is_outdated and not is_applied:
            raise InputError(
                f"The findings have changed since {self.path} was made, or it belongs to another scan. "
                f"Edit the current markups of {result.seriesuid} instead."
            )
        if deleted and not (self.scan_stamps or self.result_hashes):
            raise InputError(
                f"{self.path} has no record of the findings that it was made from, so it cannot reject "
                f"{len(deleted)} of them. Edit the current markups of {result.seriesuid}, or reject them in a table."
            )
        rejections = [Wish("reject", finding.center_lps_mm) for finding in deleted]
        return [*rejections, *(Wish("add", position) for position in self.positions_lps_mm)]


def is_edited_in_place(path: Path, scan_directory: ScanFolder) -> bool:
    """Return whether `path` is the scan's own markups file, overwritten by the user."""
    own_path = scan_directory.path / FILES["markups"][0]
    return path.exists() and own_path in scan_directory.in_the_way(["markups"]) and own_path.samefile(path)


def make_backup_path(path: Path) -> Path:
    return path.with_name(f"edited-{datetime.now():%Y%m%d-%H%M%S-%f}.mrk.json")
