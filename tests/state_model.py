"""The ground truth for the state machine: scans with known lesions, and Lung-RADS for them.

It uses none of the product's clinical code. All lesions are solid, visits are at least a year apart, and two different
sizes differ by over 1.5 mm, so only those rules of Lung-RADS v2022 are needed.
"""

import io
from dataclasses import dataclass, field
from functools import lru_cache

from stub_networks import SITES, make_chest
from support import slices_of

DETECTED_SITE, MISSED_SITE = "right_upper", "left_lower"
DETECTED_SIZES_MM, MISSED_SIZES_MM, EDITED_SIZE_MM = (10, 7.4, 0, 17, 5.5), (0, 12, 17), 14
CATEGORIES = ("1", "2", "3", "4A", "4B")
RECOMMENDATIONS = ("in 12 months", "in 12 months", "in 6 months", "in 3 months", "work-up")
_TRUNCATED_SLICE_COUNT = 30  # Ends below DETECTED_SITE and above MISSED_SITE.


@dataclass(frozen=True)
class Images:
    """The voxels of one scan. A size of 0 means no lesion. A truncated scan does not show `DETECTED_SITE`."""

    person: int
    seed: int
    detected_mm: float
    missed_mm: float
    is_truncated: bool

    def get_size(self, site):
        """Return None if `site` is outside the scan."""
        if site == MISSED_SITE:
            return self.missed_mm
        return None if self.is_truncated else self.detected_mm


@dataclass(frozen=True)
class Header:
    study_uid: str
    series_uid: str
    patient_id: str
    year: int


@dataclass
class ModelScan:
    """One input of the output directory.

    Attributes:
        location: The parent directory, or the index of the PACS.
        is_available: False while its images are deleted.
        table_year: The year that the patients table gives in place of the header's.
        corrections: The actions in effect, oldest first, each with the exam's category at that time.
        last_category: Its category when its images were last available.
    """

    name: str
    images: Images
    header: Header
    location: int
    is_available: bool = True
    table_year: int | None = None
    corrections: list = field(default_factory=list)
    last_category: str = "1"

    @property
    def year(self):
        return self.table_year or self.header.year

    def has_correction(self, action):
        return any(action == stored_action for stored_action, _ in self.corrections)


@lru_cache(maxsize=32)
def make_volume(images):
    lesions = {DETECTED_SITE: images.detected_mm, MISSED_SITE: images.missed_mm}
    lesions = {site: size_mm for site, size_mm in lesions.items() if size_mm}
    chest = make_chest(lesions, missed=[MISSED_SITE], anatomy=images.person, seed=images.seed)
    return chest.crop((slice(0, _TRUNCATED_SLICE_COUNT), slice(None), slice(None))) if images.is_truncated else chest


@lru_cache(maxsize=32)
def make_datasets(images, header):
    datasets = slices_of(
        make_volume(images),
        StudyInstanceUID=header.study_uid,
        SeriesInstanceUID=header.series_uid,
        FrameOfReferenceUID=f"{header.study_uid}.0",
        PatientID=header.patient_id,
        PatientName=f"Secret^Name{images.person}",
        StudyDate=f"{header.year}0301",
    )
    for number, dataset in enumerate(datasets, 1):
        dataset.SOPInstanceUID = f"{header.study_uid}.{images.seed}.{number}"
    return datasets


@lru_cache(maxsize=32)
def encode_datasets(images, header):
    buffers = []
    for dataset in make_datasets(images, header):
        dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
        buffers.append(buffer.getvalue())
    return buffers


def find_finding(findings, site):
    return next((finding for finding in findings if finding.holds(SITES[site], 5)), None)


def get_rank(category):
    """Category 0, an incomplete exam, replaces only 1 and 2."""
    return CATEGORIES.index("2" if category == "0" else category)


def compute_minimum_categories(visits):
    """Return the lowest acceptable category for each of one patient's `visits`, which are sorted by date."""
    by_site = [_compute_site_categories(visits, site) for site in (DETECTED_SITE, MISSED_SITE)]
    return [max(categories, key=get_rank) for categories in zip(*by_site, strict=True)]


def _compute_site_categories(visits, site):
    prior_mm, prior_categories, is_known = None, ["1"], site == DETECTED_SITE
    for visit in visits:
        size_mm = visit.images.get_size(site)
        if size_mm is None:
            yield min(prior_categories, key=get_rank)
            continue
        # Not monotonic: a 4B that shrinks under 6 mm is 2, while a 4A that does is 3.
        category = min((_categorize_nodule(size_mm, prior_mm, prior) for prior in prior_categories), key=get_rank)
        machine_category = category
        if site == MISSED_SITE:
            is_known = bool(size_mm) and (is_known or visit.has_correction("add"))
        elif visit.has_correction("edit") and prior_mm is None:
            category = _categorize_baseline(EDITED_SIZE_MM)
        elif visit.has_correction("edit") and size_mm <= prior_mm:
            category = min(category, _categorize_baseline(EDITED_SIZE_MM), key=get_rank)
        is_reported = is_known and not (site == DETECTED_SITE and visit.has_correction("reject"))
        yield category if is_reported else "1"
        if not is_reported:
            category = "1"
        if not visit.is_available:  # It cannot be rated again, so later visits inherit at most its stored category.
            category = min(category, CATEGORIES[get_rank(visit.last_category)], key=get_rank)
        prior_mm, prior_categories = size_mm, [category, max(category, machine_category, key=get_rank)]


def _categorize_nodule(size_mm, prior_mm, prior_category):
    if not size_mm or prior_mm is None:
        return _categorize_baseline(size_mm)
    if not prior_mm:
        return "4B" if size_mm >= 8 else "4A" if size_mm >= 6 else "3"
    if size_mm > prior_mm:
        return "4B" if size_mm >= 8 else "4A"
    if prior_category == "4B":
        return "4B" if size_mm == prior_mm else _categorize_baseline(size_mm)
    return "3" if prior_category == "4A" else "2"


def _categorize_baseline(size_mm):
    return "4B" if size_mm >= 15 else "4A" if size_mm >= 8 else "3" if size_mm >= 6 else "2" if size_mm else "1"
