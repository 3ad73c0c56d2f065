"""A DICOMweb client: QIDO-RS, WADO-RS and STOW-RS. It never modifies or deletes anything in the PACS."""

from __future__ import annotations

import ipaddress
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit
from uuid import uuid4
from xml.etree import ElementTree

import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from urllib3 import Retry

from data_prep.errors import InputError, Unavailable
from data_prep.reading.archive_credentials import PASSWORD, TOKEN, USER, get_credentials
from data_prep.reading.archive_http import HttpStatusError, IncompleteResponseError, Session, translate_errors
from data_prep.reading.dicom_values import tag_of, whole_number

PAGE_SIZE = 200  # Azure's maximum.
RETRIES = Retry(
    total=4, other=0, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504), allowed_methods=None
)
_SERVER_LIMIT_MULTIPLE = 50  # Servers' result limits are multiples of this. Orthanc returns one more than its limit.
_ACCEPT_JSON = {"Accept": "application/dicom+json, application/json"}
_ANY_TRANSFER_SYNTAX = (("application/dicom", "*"),)
_UNSUPPORTED_STATUS_CODES = (400, 404, 405, 406, 501)
_RETRIEVAL_THREAD_COUNT = 8
_DUPLICATE_FAILURE_REASON = "45070"  # Azure: the instance is already stored.
# Warning 299 reports truncation, but also query options that the server does not support.
_TRUNCATION_WARNING = re.compile(r"\b299 (?![^,]*(fuzzy|not supported))", re.IGNORECASE)

Attributes = dict[str, Any]  # A dataset in the DICOM JSON model.
_Instance = TypeVar("_Instance")


@dataclass(frozen=True)
class Study:
    """A study's QIDO matches. Orthanc has one match for each PatientID under which it stores the study."""

    uid: str
    matches: tuple[Attributes, ...]

    @property
    def patient_id(self) -> str:
        return value(self.matches[0], "PatientID")

    @property
    def date(self) -> str:
        """As YYYYMMDD, or empty."""
        return re.sub(r"[-./]", "", value(self.matches[0], "StudyDate"))


class SearchResult(NamedTuple):
    matches: list[Attributes]
    is_truncated: bool


class Archive:
    """A PACS at the DICOMweb root `url`. Every failed request raises `Unavailable`.

    `private_directory` restricts the credentials; see `get_credentials`.
    """

    def __init__(self, url: str, private_directory: Path | None = None) -> None:
        self.url, self._session = normalize_url(url), Session(RETRIES)
        self.credentials = self._session.auth = get_credentials(self.url, private_directory)
        if self.credentials and urlsplit(self.url).scheme == "http" and not is_loopback_url(self.url):
            raise InputError("A token or password would cross the network unencrypted. Use the PACS's https URL.")
        self._client = DICOMwebClient(self.url, self._session)
        self._client.set_http_retry_params(retry=False)

    def check(self) -> None:
        """Raise unless the PACS responds to a minimal query."""
        self._search_page("studies", {"limit": 1})

    def raise_if_unauthorized(self) -> None:
        """Raise if any request had its credentials rejected, even if the caller handled that error."""
        if self._session.authorization_error:
            raise self._session.authorization_error

    def search_ct_studies(self, *, since: str = "", **filters: str) -> tuple[list[Study], bool]:
        """Return the CT studies that match `filters` exactly, and whether the PACS truncated that list.

        `since` is the earliest StudyDate, as YYYYMMDD. The filters are applied again here, because a server may ignore
        one or treat a character as a wildcard.
        """
        result = self._search_date_range({"ModalitiesInStudy": "CT", **filters}, since, "")
        matches_by_uid = defaultdict(list)
        for match in sorted(result.matches, key=_get_study_key):
            if all(value(match, keyword) == expected for keyword, expected in filters.items()):
                matches_by_uid[value(match, "StudyInstanceUID")].append(match)
        studies = (Study(uid, tuple(matches)) for uid, matches in matches_by_uid.items())
        return [study for study in studies if study.date >= since], result.is_truncated

    def find_ct_study(self, study_uid: str) -> Study | None:
        return next(iter(self.search_ct_studies(StudyInstanceUID=study_uid)[0]), None)

    def search_series(self, study: Study) -> list[Attributes]:
        counts = [int(value(match, "NumberOfStudyRelatedSeries") or 0) for match in study.matches]
        path, parameters = f"studies/{quote(study.uid)}/series", {"includefield": "NumberOfSeriesRelatedInstances"}
        return self._search_children(path, "SeriesInstanceUID", parameters, sum(counts))

    def search_instance_uids(self, study_uid: str, series_uid: str, expected_count: int = 0) -> list[str]:
        path = f"studies/{quote(study_uid)}/series/{quote(series_uid)}/instances"
        matches = self._search_children(path, "SOPInstanceUID", {}, expected_count)
        return sorted(value(match, "SOPInstanceUID") for match in matches)

    def count_instances(self, study_uid: str, series: Attributes) -> int:
        reported_count = int(value(series, "NumberOfSeriesRelatedInstances") or 0)
        return reported_count or len(self.search_instance_uids(study_uid, value(series, "SeriesInstanceUID")))

    def retrieve_instance_metadata(self, study_uid: str, series_uid: str, instance_uid: str) -> Attributes:
        with translate_errors():
            return self._client.retrieve_instance_metadata(study_uid, series_uid, instance_uid)

    def retrieve_instance(self, study_uid: str, series_uid: str, instance_uid: str) -> Dataset:
        with translate_errors():
            dataset = self._client.retrieve_instance(
                study_uid, series_uid, instance_uid, media_types=_ANY_TRANSFER_SYNTAX
            )
            return _validate_pixel_data(dataset)

    def retrieve_series_metadata(self, study_uid: str, series_uid: str, min_count: int) -> list[Attributes]:
        retrieve_all = self._client.retrieve_series_metadata
        return self._retrieve(retrieve_all, self.retrieve_instance_metadata, study_uid, series_uid, min_count)

    def retrieve_series(self, study_uid: str, series_uid: str, min_count: int) -> list[Dataset]:
        def retrieve_all(study_uid: str, series_uid: str) -> list[Dataset]:
            datasets = self._client.retrieve_series(study_uid, series_uid, media_types=_ANY_TRANSFER_SYNTAX)
            return list(map(_validate_pixel_data, datasets))

        return self._retrieve(retrieve_all, self.retrieve_instance, study_uid, series_uid, min_count)

    def store_instances(self, files: Mapping[str, bytes]) -> None:
        """Store DICOM `files`, keyed by SOPInstanceUID. Raise unless the response lists each as stored.

        dicomweb-client is not used here: it discards a response whose Content-Type has a parameter or whose status is
        409, and sends a large body as a generator, which a retry finds exhausted.
        """
        boundary = uuid4().hex
        part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        body = b"".join(part_header + content + b"\r\n" for content in files.values()) + f"--{boundary}--".encode()
        headers = _ACCEPT_JSON | {"Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'}
        with translate_errors():
            response = self._session.post(f"{self.url}/studies", data=body, headers=headers)
            if response.status_code != 409:
                response.raise_for_status()
            stored_count = len(files.keys() & _parse_stored_uids(response))
        if stored_count < len(files):
            raise Unavailable(
                f"the STOW response (HTTP {response.status_code}) lists {stored_count} of {len(files)} instances as "
                "stored. Check the PACS's log."
            )

    def _retrieve(
        self,
        retrieve_all: Callable[..., list[_Instance]],
        retrieve_one: Callable[..., _Instance],
        study_uid: str,
        series_uid: str,
        min_count: int,
    ) -> list[_Instance]:
        """Retrieve a series in one request or, where that is not supported (AWS HealthImaging), by instance."""

        def send_requests() -> list[_Instance]:
            try:
                with translate_errors():
                    instances = retrieve_all(study_uid, series_uid)
            except HttpStatusError as error:
                if error.status_code not in _UNSUPPORTED_STATUS_CODES:
                    raise
                instance_uids = self.search_instance_uids(study_uid, series_uid)
                with ThreadPoolExecutor(_RETRIEVAL_THREAD_COUNT) as pool:
                    instances = list(pool.map(lambda uid: retrieve_one(study_uid, series_uid, uid), instance_uids))
            if len(instances) < min_count:
                raise IncompleteResponseError(f"the PACS returned {len(instances)} of {min_count} images. Run again.")
            return instances

        return self._session.retry_incomplete(send_requests)

    def _search_date_range(self, filters: dict[str, str], first_date: str, last_date: str) -> SearchResult:
        """Search for studies, and split the date range if the server has, or may have, truncated the list."""
        parameters = {"includefield": ["NumberOfStudyRelatedInstances", "NumberOfStudyRelatedSeries"], **filters}
        if first_date or last_date:
            parameters["StudyDate"] = f"{first_date}-{last_date}"
        result = self._search_pages("studies", parameters, _get_study_key)
        count = len(result.matches)
        may_be_truncated = count >= _SERVER_LIMIT_MULTIPLE and count % _SERVER_LIMIT_MULTIPLE <= 1
        dates = {value(match, "StudyDate") for match in result.matches}
        dates_in_range = sorted(text for text in dates if first_date <= text <= (last_date or "9") and _is_date(text))
        if not (result.is_truncated or may_be_truncated) or not dates_in_range or first_date == last_date != "":
            return result
        middle = dates_in_range[len(dates_in_range) // 2]
        starts = [first_date, middle] if dates_in_range[1:] else [first_date, middle, _shift_date(middle, 1)]
        ranges = [*((start, _shift_date(end, -1)) for start, end in pairwise(starts)), (starts[-1], last_date)]
        results = [self._search_date_range(filters, start, end) for start, end in ranges if start <= (end or "9")]
        matches = {_get_study_key(match): match for part in (result, *results) for match in part.matches}
        return SearchResult(list(matches.values()), any(part.is_truncated for part in results))

    def _search_children(
        self, path: str, uid_keyword: str, parameters: dict[str, Any], expected_count: int
    ) -> list[Attributes]:
        """List a study's series or a series' instances. Neither exists without any, so an empty list is retried."""

        def send_requests() -> list[Attributes]:
            result = self._search_pages(path, parameters, lambda match: value(match, uid_keyword), expected_count)
            if not result.matches or result.is_truncated:
                state = "a truncated" if result.matches else "an empty"
                raise IncompleteResponseError(f"the PACS returned {state} list of {path.split('/')[-1]}. Run again.")
            return result.matches

        return self._session.retry_incomplete(send_requests)

    def _search_pages(
        self,
        path: str,
        parameters: dict[str, Any],
        get_key: Callable[[Attributes], object],
        expected_count: int = 0,
        limit: int | None = PAGE_SIZE,
    ) -> SearchResult:
        """Request pages until one adds no match, or there are `expected_count`. A server may return short pages."""
        matches: dict[object, Attributes] = {}
        offset, is_truncated = 0, False
        while True:
            page = self._search_page(path, parameters | {"limit": limit, "offset": offset})
            if all(get_key(match) in matches for match in page.matches):
                break
            matches |= {get_key(match): match for match in page.matches}
            offset, is_truncated = offset + len(page.matches), page.is_truncated
            if len(matches) == expected_count and not is_truncated:
                return SearchResult(list(matches.values()), False)
        if len(matches) == limit:  # The server may ignore the offset or, as Orthanc 1.10 does, apply the limit first.
            return self._search_pages(path, parameters, get_key, expected_count, limit=None)
        return SearchResult(list(matches.values()), is_truncated)

    def _search_page(self, path: str, parameters: dict[str, Any]) -> SearchResult:
        """dicomweb-client is not used here, because it does not return the Warning header."""
        query = "&".join(
            f"{name}={quote(str(item), safe='')}"
            for name, items in parameters.items()
            for item in (items if isinstance(items, list) else [items])
            if item is not None
        )
        with translate_errors():
            response = self._session.get(f"{self.url}/{path}?{query}", headers=_ACCEPT_JSON)
            response.raise_for_status()
            matches = _parse_json_datasets(response)
        return SearchResult(matches, bool(_TRUNCATION_WARNING.search(response.headers.get("Warning", ""))))


def value(attributes: Attributes, keyword: str) -> str:
    """Return an attribute's first value as text, or an empty string."""
    first = (_get_values(attributes, keyword) or [None])[0]
    if isinstance(first, dict):  # A person name.
        return "=".join(first.get(group, "") for group in ("Alphabetic", "Ideographic", "Phonetic")).rstrip("=")
    return "" if first is None else str(first).strip()


def get_json_key(keyword: str) -> str:
    return f"{tag_of(keyword):08X}"


def normalize_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("That is not a DICOMweb URL. Give its root, such as https://pacs.example.org/dicom-web.")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise InputError(f"Give the DICOMweb root alone. Put a token in {TOKEN}, or use {USER} and {PASSWORD}.")
    return parts.geturl().rstrip("/")


def is_loopback_url(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _get_values(attributes: Attributes, keyword: str) -> Sequence[Any]:
    return attributes.get(get_json_key(keyword), {}).get("Value") or ()


def _get_study_key(match: Attributes) -> tuple[str, str]:
    return value(match, "StudyInstanceUID"), value(match, "PatientID")


def _parse_json_datasets(response: requests.Response) -> list[Attributes]:
    response.encoding = "utf-8"
    content = response.json() if response.content else []
    datasets = content if isinstance(content, list) else [content]
    if not all(isinstance(element, dict) for dataset in datasets for element in dataset.values()):
        raise ValueError("the response is not in the DICOM JSON model")
    return datasets


def _parse_xml_dataset(node: ElementTree.Element) -> Attributes:
    """Convert sequences and plain values from the Native DICOM Model to the DICOM JSON model."""
    return {
        attribute.attrib["tag"].upper(): {
            "Value": [_parse_xml_dataset(child) if child.tag.endswith("Item") else child.text for child in attribute]
        }
        for attribute in node
    }


def _parse_stored_uids(response: requests.Response) -> set[str]:
    """Return the SOPInstanceUIDs that a STOW response lists as stored, now or earlier."""
    is_xml = "xml" in response.headers.get("Content-Type", "") and response.content
    datasets = (
        [_parse_xml_dataset(ElementTree.fromstring(response.content))] if is_xml else _parse_json_datasets(response)
    )

    def get_items(keyword: str) -> Iterable[Attributes]:
        return (item for dataset in datasets for item in _get_values(dataset, keyword))

    reasons = {
        value(item, "ReferencedSOPInstanceUID"): value(item, "FailureReason") for item in get_items("FailedSOPSequence")
    }
    stored_uids = {value(item, "ReferencedSOPInstanceUID") for item in get_items("ReferencedSOPSequence")}
    return (stored_uids - reasons.keys()) | {uid for uid in reasons if reasons[uid] == _DUPLICATE_FAILURE_REASON}


def _validate_pixel_data(dataset: Dataset) -> Dataset:
    """Raise for an image that was truncated within a well-formed response. pydicom reads it without an error."""
    element = dataset.get_item(tag_of("PixelData"))
    declared_length = getattr(element, "length", 0xFFFFFFFF)
    is_short = element is not None and declared_length != 0xFFFFFFFF and len(element.value or b"") < declared_length
    if is_short or (element is None and whole_number(dataset, "Rows") and "Image" in dataset.SOPClassUID.name):
        raise IncompleteResponseError("an image from the PACS is truncated. Run again, or repair the series there.")
    return dataset


def _is_date(text: str) -> bool:
    with suppress(ValueError):
        return text.isdecimal() and date(1000, 1, 1) < date.fromisoformat(text) < date.max
    return False


def _shift_date(text: str, day_count: int) -> str:
    return f"{date.fromisoformat(text) + timedelta(day_count):%Y%m%d}"
