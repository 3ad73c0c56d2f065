"""The `nodule-cad` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from data_prep.annotations.unused import report_unused
from data_prep.errors import InputError
from nodule_cad import commands, options
from nodule_cad.memory import tune_process
from nodule_cad.version import __version__


def console() -> int:
    """The command in a process of its own, whose allocator it may tune."""
    tune_process()
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    report_unused.cache_clear()
    try:
        problem = given.run(given)
    except InputError as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename or 'A file'}: {error.strerror}. Check the path and the free space."
    except KeyboardInterrupt:
        problem = "Interrupted. Run the same command again to finish."
    if problem:
        print(f"nodule-cad: {problem}", file=sys.stderr)
    return 1 if problem else 0


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _add_search_options(add: Callable[..., object]) -> None:
    add("--mode", choices=options.MODES, help="default: fused")
    add("--search-region", "--search_region", choices=options.SEARCH_REGIONS, help="whole is for crops")
    add("--outputs", help=f"all (the default), or a comma list of {', '.join(options.OUTPUTS)}")
    add("--threshold", help="the probability from which a mark is a finding (default: calibrated)")
    add("--precision", choices=options.PRECISIONS, help="default: auto")
    add("--int8", action=argparse.BooleanOptionalAction, help="8-bit integers on a processor (default: on)")
    add("--overlay", dest="overlays", type=_path, action="append", default=[], help="JSON or YAML for the config")
    add("--guideline", choices=options.GUIDELINES, help="whose advice to give (default: lung-rads)")
    add("--patients", type=_path, help="CSV with seriesuid or patient, and date, age, sex, family_history or emphysema")
    add("--header-ids", action=argparse.BooleanOptionalAction, help="write the headers' patient ids in place of codes")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nodule-cad", description="Lung nodules in chest CT. For research use.")
    parser.add_argument("--version", action="version", version=__version__)
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], str | None], *shared: str) -> Callable[..., object]:
        own = subcommands.add_parser(run.__name__.replace("_", "-"), help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        if "output" in shared:
            own.add_argument("-o", "--output", "--output_dir", type=_path, required=True, help="the folder to write to")
        if "bundles" in shared:
            own.add_argument("--bundles", type=_path, help="a folder of bundles to use instead of the shipped")
        if "device" in shared:
            own.add_argument("--device", help="auto, cpu, cuda or cuda:N")
        return own.add_argument

    add = command(commands.detect, "output", "bundles", "device")
    add("scans", type=_path, nargs="+", help="volume files, DICOM folders or archives, or trees of them")
    _add_search_options(add)
    add("--follow-up", "--follow_up", action="store_const", const=True, help="follow each patient from scan to scan")
    add("--prior", type=_path, help="an earlier scan of the same patient")
    add("--scan-date", "--scan_date", help="YYYY-MM-DD, for follow-up where the files have no date")
    add("--prior-date", "--prior_date", help="the same for the prior")

    add = command(commands.pacs, "output", "bundles", "device")
    add("url", help="the archive's DICOMweb root")
    add("--study", dest="studies", metavar="UID", action="append", default=[], help="only this one; may be repeated")
    add("--since", metavar="DATE", help="only studies from this day on, as YYYY-MM-DD")
    add("--send", action="store_true", help="store each SEG and SR in the archive")
    add("--watch", action="store_true", help="keep looking for new studies")
    add("--settle", default=60, metavar="SECONDS", help="with --watch, how long a study must not change (default: 60)")
    add("--follow-up", "--follow_up", action="store_true", help="always on")
    _add_search_options(add)

    add = command(commands.test_archive)
    add("folder", type=_path, help="a new folder, or that of an earlier test archive")
    add("scans", type=_path, nargs="*", help="DICOM files or folders to put in it")
    add("--port", type=int, default=8042)

    add = command(commands.review, "device")
    add("output", type=_path, help="the output folder of detect or pacs")
    add("--port", type=int, default=0, help="default: any free one")

    add = command(commands.correct, "device")
    add("output", type=_path, help="the output folder of detect or pacs")
    add("file", type=_path, help="CSV with seriesuid, action, coordX, coordY and coordZ, or an edited markups.mrk.json")
    add("--scan", metavar="SERIESUID", help="whose markups they are, if the file no longer says")
    add("--reviewed", action="store_true", help="also mark each scan in the file as reviewed")

    add = command(commands.phantom)
    add("file", type=_path, help="a .nii.gz to write")

    add = command(commands.prepare, "output")
    add("scans", type=_path, nargs="*", help="folders of scans, or a Decathlon list")
    add("--reviewed", type=_path, action="append", default=[], help="an output folder, for its reviewed scans")
    add("--annotations", type=_path, action="append", default=[], help="CSV of nodules, as LUNA16's; may be repeated")
    add("--excluded", type=_path, action="append", default=[], help="CSV of findings to ignore; may be repeated")
    add("--split", type=_path, action="append", default=[], help="CSV with seriesuid, split and perhaps patient_id")
    add("--crops", type=_path, help="CSV that says which volumes are crops about one nodule")
    add("--labels", type=_path, help="folder of nodule label volumes, named as the scans")
    add("--readers", type=_path, help="folder of NAME_readers volumes, in which bit n is reader n's outline")
    add("--lung-masks", "--lung_masks", type=_path, help="folder of lung masks, named as the scans")
    add("--lobe-masks", "--lobe_masks", type=_path, help="folder of lobe masks, named as the scans")
    add("--partial", action="store_true", help="allow annotations of scans that are not here")
    add("--workers", type=int, help="processes (default: one a core, up to 8)")

    add = command(commands.adopt, "device")
    add("runs", type=_path, nargs="*", help="the output_dir of each training run")
    add("--into", type=_path, required=True, help="a folder of bundles; a new one starts from the shipped")
    add("--data", type=_path, help="prepared data whose dev split calibrates (default: the first run's)")

    add = command(commands.froc)
    add("marks", type=_path, nargs="+", help="CSV with seriesuid, coordX, coordY, coordZ and probability")
    add("--annotations", type=_path, action="append", required=True, help="CSV of the reference nodules")
    add("--excluded", type=_path, action="append", default=[], help="CSV of findings to ignore; may be repeated")
    add("--scans", type=_path, help="the list of scans (default: scans.csv beside the marks)")
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=_path, help="draw the curve into this .png, .svg or .pdf")

    add = command(commands.cross_validate, "output", "bundles", "device")
    add("data", type=_path, help="LUNA16, prepared")
    add("--no-training", action="store_true", help="score the bundles as they are")
    add("--epochs", type=int, help="for each network (default: the full recipe's)")
    add("--steps-per-epoch", type=int)

    add = command(commands.check_device, "device")
    add("scan", type=_path, nargs="?", help="a scan to check on (default: the phantom)")

    command(commands.pack, "output", "bundles")

    add = command(commands.label_setup, "bundles")
    add("app", type=_path, help="a new folder for the app")

    add = command(commands.label_start)
    add("app", type=_path, help="the folder from label-setup")
    add("--studies", required=True, help="a folder of NIfTI or NRRD scans, or a DICOMweb root, which OHIF needs")
    add("--port", type=int, default=8000)
    return parser
