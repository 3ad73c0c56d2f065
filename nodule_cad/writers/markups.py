"""The findings as a point list for 3D Slicer."""

import json
from pathlib import Path

from data_prep.files import write_json
from data_prep.reading.sources import short_hash
from nodule_cad.clinical.wording import sentence
from nodule_cad.store.results import NOTICE, Result

SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)


def hash_positions(result: Result) -> str:
    """Hash the findings' positions. This is the only stamp in the files of version 0.1, so it must not change."""
    return short_hash([finding.center_lps_mm for finding in result.findings])[:8]


def hash_result(result: Result) -> str:
    """Hash the scan's identity and detections, so that `correct` recognizes a file that was written for others."""
    findings = [(*finding.center_lps_mm, finding.size_mm, finding.mean_hu) for finding in result.findings]
    candidates = [candidate.center_lps_mm for candidate in result.candidates]
    return short_hash(json.dumps([result.seriesuid, result.patient, result.date, findings, candidates]))[:8]


def write_markups(result: Result, path: Path) -> None:
    result_stamp = f"[result {hash_result(result)}]"
    stamps = f"[{result.seriesuid} {hash_positions(result)}] {result_stamp}"
    points = [
        {
            "id": str(finding.number),
            "label": f"{finding.number}: {finding.size_mm:.1f} mm",
            "description": " ".join(
                (
                    sentence(finding, rated=result.guideline == "lung-rads"),
                    f"Probability {finding.probability:.2f}. Next, for {finding.advice_rule}: {finding.advice}",
                    *finding.suggestions,
                    *result.warnings,
                    result.review_note,
                    stamps,
                )
            ),
            "position": list(finding.center_lps_mm),
            "positionStatus": "defined",
            "locked": False,
        }
        for finding in result.findings
    ]
    markup = {
        "type": "Fiducial",
        "name": "Lung nodules",
        "description": " ".join((*result.summary(), NOTICE, stamps)),
        "labelFormat": f"added %d {result_stamp}",  # Slicer keeps it in an emptied list, unlike the description.
        "coordinateSystem": "LPS",
        "coordinateUnits": "mm",
        "controlPoints": points,
    }
    write_json(path, {"@schema": SCHEMA, "markups": [markup]})
