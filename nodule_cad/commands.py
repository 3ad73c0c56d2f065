"""The subcommands of `nodule-cad`. Each returns what went wrong, if anything did; its docstring is its help."""

from __future__ import annotations

import json
import signal
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from data_prep.errors import InputError
from data_prep.ownership import refuse_in_the_way
from nodule_cad import options

if TYPE_CHECKING:
    from nodule_cad.engines.batch import BatchEvaluator
    from nodule_cad.store.results import Result


def detect(given: Namespace) -> str | None:
    """Find, outline and measure the nodules in scans."""
    return _evaluator(given, given.scans, **_pick(given, "follow_up", "prior", "scan_date", "prior_date")).run_job()


def pacs(given: Namespace) -> str | None:
    """Follow the chest CT studies of a DICOMweb archive, and store the results there."""
    from data_prep.reading.archive import Archive

    archive, since = Archive(given.url), options.day("since", given.since)
    settle_seconds = options.number("settle", given.settle, 0, 86_400)
    if given.send and "dicom" not in options.some_of("outputs", given.outputs or "all", options.OUTPUTS):
        raise InputError("--send stores the DICOM output, which --outputs leaves out. Add dicom to it.")
    from nodule_cad.tools.pacs import Pacs

    link = Pacs(archive, _evaluator(given, [], follow_up=True), studies=given.studies, since=since, send=given.send)
    return link.watch(settle_seconds) if given.watch else link.once()


def test_archive(given: Namespace) -> None:
    """Start Orthanc on 127.0.0.1, as an archive to try things on."""
    from nodule_cad.tools.orthanc import fill, running

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that Orthanc ends too.
    with running(given.folder, given.port) as orthanc:
        print(f"{fill(orthanc.url, given.scans)} files were added. The archive is {orthanc.url}", flush=True)
        orthanc.process.wait()


def review(given: Namespace) -> None:
    """Serve a page on 127.0.0.1 to look at the results and correct them."""
    from nodule_cad.tools.review.server import serve

    serve(given.output, given.port, given.device)


def correct(given: Namespace) -> None:
    """Correct results from a table, or from markups that were edited in 3D Slicer."""
    from nodule_cad.tools.correct import correct

    def print_result(result: Result) -> None:
        summary = f"Lung-RADS {result.lung_rads}. Findings: {len(result.findings)}. {result.review_note}"
        print(f"{result.seriesuid}: {summary}", flush=True)

    correct(given.output, given.file, **_pick(given, "scan", "reviewed", "device"), on_result=print_result)


def phantom(given: Namespace) -> None:
    """Write a made-up chest with three nodules."""
    if not given.file.name.endswith(".nii.gz"):
        raise InputError(f"{given.file} must end in .nii.gz.")
    from data_prep.phantom import NODULES, save_phantom

    save_phantom(given.file)
    print(f"{given.file} has these nodules, in LPS mm:")
    for nodule in NODULES:
        print(f"  {nodule.diameter_mm:g} mm at {nodule.center_lps_mm}")


def prepare(given: Namespace) -> None:
    """Check annotated scans and convert them for training."""
    from data_prep.training_set import prepare
    from data_prep.training_set.jobs import Inputs

    workers = None if given.workers is None else options.whole_number("workers", given.workers)
    if not given.scans and not given.reviewed:
        raise InputError("Give folders of scans, or --reviewed and an output folder.")
    inputs, more = Inputs(**_pick(given, *Inputs.__dataclass_fields__)), []
    if given.reviewed:
        from nodule_cad.tools.reviewed import reviewed_jobs

        more = reviewed_jobs(given.reviewed)
    print(prepare.summary(prepare.prepare(inputs, given.output, workers, more)))
    print(f"Check the annotations in {given.output / 'annotations.png'}")


def adopt(given: Namespace) -> None:
    """Put trained weights into the pipeline, and calibrate it again."""
    from nodule_cad.tools.adopt import adopt

    for mode, outcome in adopt(given.runs, given.into, given.data, given.device or "auto").items():
        print(f"Calibration of {mode}: {outcome}.")
    print(f"Use the result with --bundles {given.into}")


def froc(given: Namespace) -> None:
    """Score marks by LUNA16's rules."""
    from nodule_cad.scoring.froc import describe
    from nodule_cad.scoring.submission import score_submission

    if given.plot and given.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{given.plot} must end in .png, .svg or .pdf.")
    if given.plot and given.plot.exists():
        from nodule_cad.scoring.plots import is_our_plot

        refuse_in_the_way([] if is_our_plot(given.plot) else [given.plot])
    curve, notes = score_submission(given.marks, given.annotations, given.excluded, given.scans)
    sys.stderr.writelines(f"{note}\n" for note in notes)
    print(json.dumps(curve.summary(), indent=2) if given.json else describe(curve.summary()))
    if given.plot:
        from nodule_cad.scoring.plots import plot_froc

        plot_froc(curve, given.plot)


def cross_validate(given: Namespace) -> None:
    """Run LUNA16's ten-fold protocol: train from scratch, or from --bundles, and score."""
    from nodule_cad.scoring.froc import describe
    from nodule_cad.tools.cross_validation import cross_validate

    settings = {name: value for name, value in _pick(given, "epochs", "steps_per_epoch").items() if value is not None}
    train = not given.no_training
    print(
        describe(
            cross_validate(
                given.data,
                given.output,
                start=given.bundles,
                train=train,
                settings=settings,
                device=given.device or "auto",
            )
        )
    )


def check_device(given: Namespace) -> str | None:
    """Check that a GPU gives the processor's findings and can train, and time the two."""
    from nodule_cad.tools.check_device import check_device

    return check_device(given.device or "cuda", given.scan)


def pack(given: Namespace) -> None:
    """Write a self-contained zip of each bundle."""
    from nodule_cad.tools.pack import pack

    print(*pack(given.output, given.bundles), sep="\n")


def label_setup(given: Namespace) -> None:
    """Set up MONAI Label's monaibundle app with the bundles."""
    from nodule_cad.tools.label import set_up

    set_up(given.app, given.bundles)
    print(f"Start it with: nodule-cad label-start {given.app} --studies FOLDER")


def label_start(given: Namespace) -> None:
    """Start that app on 127.0.0.1."""
    from nodule_cad.tools.label import start

    start(given.app, given.studies, given.port)


def _evaluator(given: Namespace, scans: list[Path], **settings: object) -> BatchEvaluator:
    options.some_of("outputs", "all" if given.outputs is None else given.outputs, options.OUTPUTS)
    from nodule_cad.api import Detector

    searching = _pick(given, "mode", "search_region", "threshold", "device", "precision", "bundles", "overlays")
    detector = Detector(**searching, **_pick(given, "int8", "guideline", "patients"))
    return detector.evaluator(scans, given.output, **_pick(given, "outputs", "header_ids"), **settings)


def _pick(given: Namespace, *names: str) -> dict:
    return {name: getattr(given, name) for name in names}
