"""A scan's `report.html`: one file that needs no network."""

from pathlib import Path

from data_prep.files import write_text
from nodule_cad.clinical.advice import most_serious_first
from nodule_cad.clinical.examined import Examined
from nodule_cad.writers.change_pictures import then_and_now, volume_curve
from nodule_cad.writers.lung_pictures import overviews
from nodule_cad.writers.pages import render, scan_name
from nodule_cad.writers.pictures import PIXELS, stacks


def write_report(examined: Examined, source: str, path: Path) -> None:
    result = examined.result
    page = render(
        "report.html",
        result=result,
        name=scan_name(source, result.patient, result.date),
        scan=examined.scan,
        findings=most_serious_first(result.findings),
        overviews=overviews(examined),
        stacks={nodule.finding.number: stacks(examined.scan, nodule) for nodule in examined.nodules},
        pairs={finding.track: then_and_now(examined, finding) for finding in (*result.findings, *result.gone)},
        curves={finding.track: volume_curve(finding.history) for finding in result.findings},
        pixels=PIXELS,
    )
    write_text(path, page)
