"""MONAI Label's own server, with what it lacks: it tells clients why a scan was refused, and other sites nothing.

`label-start` runs this module with MONAI Label's arguments.
"""

import logging
import re
import shutil
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from monailabel.app import app
from monailabel.datastore import dicom
from monailabel.datastore.utils.convert import dicom_to_nifti
from monailabel.endpoints.ohif import get_ohif
from monailabel.main import Main

from data_prep.errors import InputError
from data_prep.reading.archive import value
from data_prep.reading.converted_series import read_series_metadata, write_converted_series
from data_prep.reading.discovery import find_one
from nodule_cad.engines.clinical_steps import AnswerMonaiLabeld
from nodule_cad.tools.ports import is_from_this_machine

_NOTHING_FROM_OUTSIDE = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
_OUR_SEG = "Lung nodules (research use"
_search_for_series = dicom.DICOMwebClientX.search_for_series
_get_image_uri = dicom.DICOMWebDatastore.get_image_uri
_CONVERTED_FILE_NAME = "._converted.nii.gz"  # The reader skips names that start with "._".
_cache_lock = threading.Lock()
_is_ohif_request: ContextVar[bool] = ContextVar("is_ohif_request")
_warnings: ContextVar[list[str]] = ContextVar("warnings")  # Of the request that is being answered.


@app.exception_handler(Exception)
def tell_the_cause(_: Request, error: BaseException | None) -> Response:
    """MONAI puts its own errors around ours."""
    while error and not isinstance(error, InputError):
        error = error.__cause__
    if error is None:
        return JSONResponse({"detail": "An unforeseen error occurred. See the server's log."}, 500)
    return JSONResponse({"detail": f"The scan was not searched: {error}"}, 422)


@app.middleware("http")
async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    """By itself it lets any web page that the user has open read the archive through it."""
    if not is_from_this_machine(request.headers.get("host"), request.headers.get("origin"), request.scope["server"][1]):
        return JSONResponse({"detail": "Only this machine's own pages and programs may ask."}, 403)
    if request.url.path == "/ohif/app-config.js":
        scripts = (Path(get_ohif("app-config.js").path), Path(__file__).with_name("label_notices.js"))
        return Response(b"\n".join(script.read_bytes() for script in scripts), media_type="text/javascript")
    if request.url.path.startswith("/proxy/") and request.url.query:
        # Its proxy drops the query, so OHIF would list everybody's studies as those of the patient on show.
        request.scope["path"] += f"?{request.url.query}"
    _is_ohif_request.set("/ohif" in request.headers.get("referer", ""))
    _warnings.set(warnings := list[str]())
    response = await answer(request)
    response.headers["Nodule-CAD-Warnings"] = quote(" ".join(warnings))
    if request.url.path.startswith("/ohif"):
        response.headers["Content-Security-Policy"] = _NOTHING_FROM_OUTSIDE
    return response


def keep_warning(record: logging.LogRecord) -> bool:
    """For clients that ask for the label map alone."""
    _warnings.get([]).append(record.getMessage())
    return True


def convert_series(directory: str, is_seg: bool = False) -> str:
    """Convert a downloaded CT series with our reader. MONAI Label's own ignores gaps, tilt, padding and damage."""
    if is_seg:
        return dicom_to_nifti(directory, is_seg)
    series_directory = Path(directory)
    try:
        scan = find_one(series_directory).read()
    except InputError:
        shutil.rmtree(series_directory)  # It is the server's own copy. The next request downloads the series again.
        raise
    image_count = max(len(_list_cached_uids(series_directory)), len(scan.dicom.headers) if scan.dicom else 0)
    path = series_directory / _CONVERTED_FILE_NAME  # MONAI Label copies it into its cache.
    write_converted_series(scan, image_count, path)
    return str(path)


def get_current_image_uri(datastore: Any, series_uid: str) -> str:
    """Return the converted series. A cached copy is discarded if the PACS now lists other instances."""
    if not re.fullmatch(r"\w[\w.-]*", series_uid):  # It becomes a directory name.
        raise InputError("the image id is not a SeriesInstanceUID. Choose a series that the PACS lists.")
    with _cache_lock:
        series_directory = Path(datastore._datastore.image_path(), series_uid)
        converted_path = series_directory.with_name(f"{series_uid}.nii.gz")
        instances = datastore._client.search_for_instances(
            search_filters={"SeriesInstanceUID": series_uid}, get_remaining=True
        )
        expected_uids = {value(instance, "SOPInstanceUID") for instance in instances}
        if not expected_uids:
            raise InputError("the PACS lists no images of this series. Check that it has not been deleted.")
        if series_directory.is_dir() and _list_cached_uids(series_directory) != expected_uids:
            shutil.rmtree(series_directory)
        if not series_directory.is_dir() or not read_series_metadata(converted_path):  # Or MONAI Label converted it.
            converted_path.unlink(missing_ok=True)
        _get_image_uri(datastore, series_uid)
        (series_directory / _CONVERTED_FILE_NAME).unlink(missing_ok=True)
        if missing_uids := expected_uids - _list_cached_uids(series_directory):
            raise InputError(f"the PACS lists {len(missing_uids)} images that it did not return. Try again later.")
        metadata = read_series_metadata(converted_path)
    if _is_ohif_request.get(False) and metadata and metadata.is_resampled:
        raise InputError(
            "its images are not one evenly spaced stack, so OHIF would draw the result on the wrong slices. "
            "Use 3D Slicer, or 'nodule-cad pacs --send'."
        )
    return str(converted_path)


def _list_cached_uids(series_directory: Path) -> set[str]:
    return {path.stem for path in series_directory.glob("*.dcm")}


def without_our_results(*arguments: Any, **options: Any) -> list[dict[str, Any]]:
    """It takes every SEG in an archive for a person's label, and would train the networks on their own answers."""
    found = _search_for_series(*arguments, **options)
    return [series for series in found if not value(series, "SeriesDescription").startswith(_OUR_SEG)]


if __name__ == "__main__":
    dicom.DICOMwebClientX.search_for_series, dicom.dicom_to_nifti = without_our_results, convert_series
    dicom.DICOMWebDatastore.get_image_uri = get_current_image_uri
    logging.getLogger(AnswerMonaiLabeld.__module__).addFilter(keep_warning)
    Main().run()
