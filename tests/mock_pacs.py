"""An in-process DICOMweb server (QIDO-RS, WADO-RS, STOW-RS) on 127.0.0.1, with injectable faults.

with MockPacs() as pacs:
    pacs.add_instances(datasets)
    pacs.inject_fault("stow_login_page", count=1)
    main(["pacs", pacs.url, "--send", "-o", output_directory])
"""

import copy
import io
import json
import math
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit
from zlib import crc32

import pydicom
from pydicom.datadict import keyword_for_tag

VENDORS = (
    "generic",
    "azure",  # limit over 200 is 400, counts need includefield, a duplicate is 409 with 45070, an empty POST is 204.
    "dcm4chee",  # A truncated list has Warning: 299, and a missing issuer is a hash of name and birth date.
    "aws",  # No series-level retrieval.
)
FAULTS = (
    "outage",  # Every request: 503.
    "not_found",  # Every request: 404, as from a reverse proxy without its backend.
    "login_page",  # Every request: 200 with HTML.
    "empty_series_list",
    "wado_outage",  # Retrieval of pixel data: 503.
    "wado_unauthorized",  # Retrieval of pixel data: 401.
    "truncated_download",  # The body ends within the last instance, with a matching Content-Length.
    "truncated_instance",  # The multipart body is well-formed, but its last instance is truncated.
    "dropped_connection",  # The body is shorter than its Content-Length.
    "missing_instance",  # The multipart body is well-formed, but lacks one instance.
    "stow_outage",  # 503.
    "stow_forbidden",  # 403.
    "stow_login_page",  # 200 with HTML. Nothing is stored.
    "stow_empty_response",  # 200 without a body. Nothing is stored.
    "stow_partial",  # 202. The last instance is in FailedSOPSequence.
    "stow_unlisted",  # 200. The last instance is neither stored nor listed.
    "stow_conflict",  # 409 with failure reason 272 for every instance.
)
DICOM_JSON = "application/dicom+json"
_STUDY_KEYWORDS = (
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "StudyDescription", "AccessionNumber"),
    *("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex"),
)
_SERIES_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "Modality", "SeriesNumber", "SeriesDescription")
_INSTANCE_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID", "InstanceNumber")
_ROUTE = re.compile(
    r"/dicom-web/studies(?:/([^/]+)/series(?:/([^/]+)(?:/instances/([^/]+))?)?)?(/instances|/metadata)?"
)
_BOUNDARY = "mock-pacs-boundary"
_DUPLICATE_REASON, _PROCESSING_FAILURE_REASON = 45070, 272


class Request(NamedTuple):
    """A logged request. `kind` is "studies", "series", "instances", "metadata", "retrieve" or "store"."""

    kind: str
    path: str
    query: dict
    authorization: str | None
    body_size: int


class Response(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = DICOM_JSON
    headers: tuple = ()


class StoredInstance:
    """An encoded dataset. `add_instances` also takes these, which saves encoding one for each server."""

    def __init__(self, dataset):
        self.dataset = dataset
        self.study_uid, self.series_uid = str(dataset.StudyInstanceUID), str(dataset.SeriesInstanceUID)
        self.uid, self.modality = str(dataset.SOPInstanceUID), dataset.get("Modality", "")
        dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
        dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
        dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
        self.content = buffer.getvalue()

    @cached_property
    def metadata(self):
        return pydicom.dcmread(io.BytesIO(self.content), stop_before_pixels=True).to_json_dict(
            suppress_invalid_tags=True
        )


@dataclass(eq=False)
class MockPacs:
    """A DICOMweb server whose attributes and contents a test may change while it runs.

    Attributes:
        vendor: One of `VENDORS`.
        authorization: The required Authorization header, such as "Bearer abc". Any other gets 401.
        max_page_size: The maximum number of matches in one QIDO response.
        supports_offset: If false, `offset` is ignored.
        reports_counts: If false, QIDO responses have no NumberOf...Related... attributes.
        stow_content_type: The Content-Type of a STOW response. It may name JSON or XML.
        study_overrides: By StudyInstanceUID, attributes that QIDO reports in place of those in the instances.
        requests: Every request received, oldest first.
    """

    vendor: str = "generic"
    authorization: str | None = None
    max_page_size: float = math.inf
    supports_offset: bool = True
    reports_counts: bool = True
    stow_content_type: str = DICOM_JSON
    study_overrides: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)

    def __enter__(self):
        assert self.vendor in VENDORS
        self._instances, self._faults, self._lock = {}, {}, threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler)
        self._server.pacs = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/dicom-web"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add_instances(self, datasets):
        """Store copies of `datasets`. Each replaces the instance with the same SOPInstanceUID, if any."""
        with self._lock:
            for dataset in datasets:
                instance = dataset if isinstance(dataset, StoredInstance) else StoredInstance(copy.deepcopy(dataset))
                self._instances[instance.uid] = instance

    def get_instances(self, uid=None, modality=None):
        """Return the datasets of the study, series or instance `uid` (default: all). Do not modify them."""
        return [instance.dataset for instance in self._select_instances(uid, modality)]

    def delete_instances(self, uid=None, modality=None):
        """Delete the study, series or instance `uid` (default: all), or only its instances of `modality`."""
        with self._lock:
            for instance in self._select_instances(uid, modality):
                del self._instances[instance.uid]

    def edit_instances(self, uid, modality=None, **attributes):
        """Set `attributes` in the study, series or instance `uid`. A new StudyInstanceUID merges or moves it."""
        with self._lock:
            datasets = copy.deepcopy(self.get_instances(uid, modality))
            self.delete_instances(uid, modality)
            for dataset in datasets:
                dataset.update(attributes)
            self.add_instances(map(StoredInstance, datasets))

    def replace_series(self, series_uid, datasets):
        with self._lock:
            self.delete_instances(series_uid)
            self.add_instances(datasets)

    def inject_fault(self, name, count=math.inf, uid=""):
        """Apply the fault `name` to the next `count` requests that it concerns and whose path has the UID `uid`."""
        assert name in FAULTS
        self._faults[name] = count, uid

    def clear_faults(self):
        self._faults.clear()

    def get_requests(self, kind):
        return [request for request in self.requests if request.kind == kind]

    def handle_request(self, method, target, headers, body):
        path, query_items = urlsplit(target).path, parse_qsl(urlsplit(target).query)
        if not (route := _ROUTE.fullmatch(path)):
            return Response(404)
        study_uid, series_uid, instance_uid, suffix = route.groups()
        kind = suffix[1:] if suffix else "retrieve" if series_uid else "series" if study_uid else "studies"
        kind = "store" if method == "POST" else kind
        query = {_get_keyword(name): text for name, text in query_items}
        fields = ",".join(text for name, text in query_items if name == "includefield").split(",")
        query["includefield"] = set(map(_get_keyword, fields))
        with self._lock:
            self.requests.append(Request(kind, path, query, headers.get("Authorization"), len(body)))
            if self._consume_fault("outage"):
                return Response(503)
            if self._consume_fault("not_found"):
                return Response(404)
            if self._consume_fault("login_page"):
                return _LOGIN_PAGE
            if self.authorization and headers.get("Authorization") != self.authorization:
                return Response(401)
            if kind == "store":
                return self._store_instances(headers["Content-Type"], body)
            instances = [
                instance
                for instance in self._select_instances(instance_uid or series_uid or study_uid)
                if study_uid in (None, instance.study_uid)
            ]
            if kind in ("studies", "series", "instances"):
                return self._search(kind, instances, query)
            if self.vendor == "aws" and not instance_uid:
                return Response(404)
            if not instances:
                return Response(404)
            if kind == "metadata":
                return Response(200, json.dumps([self._get_metadata(instance) for instance in instances]).encode())
            return self._retrieve_instances(instances)

    def _select_instances(self, uid, modality=None):
        with self._lock:
            return [
                instance
                for instance in self._instances.values()
                if uid in (None, instance.study_uid, instance.series_uid, instance.uid)
                and modality in (None, instance.modality)
            ]

    def _consume_fault(self, name):
        count, uid = self._faults.get(name, (0, ""))
        if count <= 0 or (uid and uid not in self.requests[-1].path.split("/")):
            return False
        self._faults[name] = count - 1, uid
        return True

    def _get_metadata(self, instance):
        return instance.metadata | _encode_attributes(self._get_coerced_attributes(instance.dataset))

    def _get_coerced_attributes(self, dataset):
        if self.vendor != "dcm4chee" or dataset.get("IssuerOfPatientID"):
            return {}
        name, birth_date = (crc32(str(dataset.get(key, "")).encode()) for key in ("PatientName", "PatientBirthDate"))
        return {"IssuerOfPatientID": f"DCM4CHEE.{name:08X}.{birth_date:08X}"}

    def _search(self, kind, instances, query):
        if kind == "series" and self._consume_fault("empty_series_list"):
            return Response(204)
        limit = int(query.get("limit", 100 if self.vendor == "azure" else 10**9))
        if self.vendor == "azure" and limit > 200:
            return Response(400)
        groups = defaultdict(list)
        for instance in instances:  # As in Orthanc, one StudyInstanceUID with two PatientIDs is two studies.
            study_key = instance.study_uid, str(instance.dataset.get("PatientID", ""))
            groups[{"studies": study_key, "series": instance.series_uid, "instances": instance.uid}[kind]].append(
                instance
            )
        matches = [self._build_match(kind, group, query["includefield"]) for group in groups.values()]
        matches = [match for match in matches if _matches_query(match, query)]
        start = int(query.get("offset", 0)) if self.supports_offset else 0
        end = start + min(limit, self.max_page_size)
        if not (page := matches[start:end]):
            return Response(204)
        warning = f'299 mock: "There are {len(matches) - end} additional results that can be requested"'
        headers = (("Warning", warning),) if self.vendor == "dcm4chee" and end < len(matches) else ()
        return Response(200, json.dumps(page).encode(), headers=headers)

    def _build_match(self, kind, instances, fields):
        keywords = {"studies": _STUDY_KEYWORDS, "series": _SERIES_KEYWORDS, "instances": _INSTANCE_KEYWORDS}[kind]
        metadata, attributes, counts = self._get_metadata(instances[0]), {}, {}
        if kind == "studies":
            attributes = {"ModalitiesInStudy": sorted({instance.modality for instance in instances})}
            attributes |= self.study_overrides.get(instances[0].study_uid, {})
            counts = {"NumberOfStudyRelatedInstances": len(instances)}
            counts["NumberOfStudyRelatedSeries"] = len({instance.series_uid for instance in instances})
        elif kind == "series":
            counts = {"NumberOfSeriesRelatedInstances": len(instances)}
        if self.reports_counts:
            attributes |= {key: count for key, count in counts.items() if self.vendor != "azure" or key in fields}
        match = {tag: metadata[tag] for tag in map(_get_json_key, keywords) if tag in metadata}
        return match | _encode_attributes(attributes)

    def _retrieve_instances(self, instances):
        if self._consume_fault("wado_outage"):
            return Response(503)
        if self._consume_fault("wado_unauthorized"):
            return Response(401)
        parts = []
        for instance in instances:
            if attributes := self._get_coerced_attributes(instance.dataset):
                (dataset := copy.deepcopy(instance.dataset)).update(attributes)
                instance = StoredInstance(dataset)
            parts.append(instance.content)
        if self._consume_fault("missing_instance"):
            parts.pop()
        if self._consume_fault("truncated_instance"):
            parts[-1] = parts[-1][:-100]
        prefix = f"--{_BOUNDARY}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        body = b"".join(prefix + part + b"\r\n" for part in parts) + f"--{_BOUNDARY}--\r\n".encode()
        content_type = f'multipart/related; type="application/dicom"; boundary={_BOUNDARY}'
        if self._consume_fault("dropped_connection"):
            return Response(200, body[:-100], content_type, (("Content-Length", len(body)), ("Connection", "close")))
        return Response(200, body[:-100] if self._consume_fault("truncated_download") else body, content_type)

    def _store_instances(self, content_type, body):
        for name, response in _STOW_FAULT_RESPONSES.items():
            if self._consume_fault(name):
                return response
        if not body:
            return Response(204 if self.vendor == "azure" else 200)
        boundary = re.search(r'boundary="?([^";]+)', content_type)[1]
        parts = (b"\r\n" + body).split(f"\r\n--{boundary}".encode())[1:-1]
        datasets = [pydicom.dcmread(io.BytesIO(part.partition(b"\r\n\r\n")[2])) for part in parts]
        if self._consume_fault("stow_unlisted"):
            datasets.pop()
        failing_count = len(datasets) if self._consume_fault("stow_conflict") else self._consume_fault("stow_partial")
        stored, failed = [], []
        for index, dataset in enumerate(datasets):
            item = pydicom.Dataset()
            item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = dataset.SOPClassUID, dataset.SOPInstanceUID
            if index >= len(datasets) - failing_count:
                item.FailureReason = _PROCESSING_FAILURE_REASON
            elif dataset.SOPInstanceUID not in self._instances:
                self.add_instances([dataset])
            elif self.vendor == "azure":
                item.FailureReason = _DUPLICATE_REASON
            (failed if "FailureReason" in item else stored).append(item)
        sequences = {"ReferencedSOPSequence": stored, "FailedSOPSequence": failed}
        content = _encode_attributes({keyword: items for keyword, items in sequences.items() if items})
        is_xml = "xml" in self.stow_content_type
        text = f"<NativeDicomModel>{_encode_xml(content)}</NativeDicomModel>" if is_xml else json.dumps(content)
        return Response(409 if not stored else 202 if failed else 200, text.encode(), self.stow_content_type)


_LOGIN_PAGE = Response(200, b"<html><body><form>Sign in</form></body></html>", "text/html; charset=utf-8")
_STOW_FAULT_RESPONSES = {
    "stow_outage": Response(503),
    "stow_forbidden": Response(403),
    "stow_login_page": _LOGIN_PAGE,
    "stow_empty_response": Response(200),
}


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        response = self.server.pacs.handle_request(self.command, self.path, self.headers, self._read_body())
        self.send_response(response.status)
        headers = {
            "Content-Type": response.content_type,
            "Content-Length": len(response.body),
            **dict(response.headers),
        }
        for name, text in headers.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(response.body)

    do_POST = do_GET

    def log_message(self, *_):
        pass

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while chunk_size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(chunk_size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)


def _get_keyword(name):
    return keyword_for_tag(int(name, 16)) if re.fullmatch("[0-9A-Fa-f]{8}", name) else name


def _get_json_key(keyword):
    return f"{pydicom.tag.Tag(keyword):08X}"


def _encode_attributes(attributes):
    (dataset := pydicom.Dataset()).update(attributes)
    return dataset.to_json_dict()


def _encode_xml(content):
    def encode_value(value):
        return f"<Item>{_encode_xml(value)}</Item>" if isinstance(value, dict) else f"<Value>{value}</Value>"

    return "".join(
        f'<DicomAttribute tag="{tag}">{"".join(map(encode_value, element["Value"]))}</DicomAttribute>'
        for tag, element in content.items()
    )


def _matches_query(match, query):
    for keyword in query.keys() - {"limit", "offset", "includefield", "fuzzymatching"}:
        values = match.get(_get_json_key(keyword), {}).get("Value", [])
        if keyword == "StudyDate" and "-" in query[keyword]:
            first_date, last_date = query[keyword].split("-")
            if not (values and first_date <= values[0] <= (last_date or "9")):
                return False
        elif query[keyword] not in values:
            return False
    return True
