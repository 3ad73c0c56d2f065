"""The HTTP layer of the DICOMweb client: timeouts, retries, and errors whose messages name no patient."""

from __future__ import annotations

import logging
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from xml.etree.ElementTree import ParseError

import requests
from pydicom.errors import InvalidDicomError
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from data_prep.errors import InputError, Unavailable
from data_prep.reading.archive_credentials import PASSWORD, TOKEN, URL, USER

TIMEOUT_SECONDS = (10, 120)  # Connect timeout and read timeout.
_DECODING_ERRORS = (ValueError, KeyError, TypeError, AttributeError, IndexError, EOFError, struct.error, ParseError)

_Value = TypeVar("_Value")

# Their log messages quote URLs, which contain patient ids.
for _name in ("dicomweb_client", "urllib3"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class Denied(Unavailable):
    """The PACS rejects the credentials, or its certificate or URL is rejected here. A retry cannot succeed."""


class HttpStatusError(Unavailable):
    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


class IncompleteResponseError(Unavailable):
    """The request succeeded, but its response is truncated or lacks listed objects."""


class Session(requests.Session):
    """A session with timeouts that follows no redirect, which could send results or queries to another host."""

    def __init__(self, retries: Retry) -> None:
        super().__init__()
        self._retries = retries
        self.authorization_error: Denied | None = None
        for scheme in ("http://", "https://"):
            self.mount(scheme, HTTPAdapter(max_retries=retries))

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        response = super().send(request, **{**options, "timeout": TIMEOUT_SECONDS, "allow_redirects": False})
        if response.status_code in (401, 403):
            error = Denied(
                f"the PACS denies access (HTTP {response.status_code}). Set a valid {TOKEN}, or {USER} and "
                f"{PASSWORD}, and name the PACS that they belong to in {URL}."
            )
            if response.status_code == 401 or request.method == "POST":  # Another 403 may concern a single study.
                self.authorization_error = error
            raise error
        if response.is_redirect:
            raise Denied("the PACS redirects to another URL. Check its DICOMweb root, and that the token is valid.")
        if response.ok and response.content:
            _validate_body(response)
        return response

    def retry_incomplete(self, send_request: Callable[[], _Value]) -> _Value:
        """Call `send_request` again after an `IncompleteResponseError`, with the backoff of HTTP-level retries."""
        for attempt in range(self._retries.total or 0):
            try:
                return send_request()
            except IncompleteResponseError:
                time.sleep(self._retries.backoff_factor * 2**attempt)
        return send_request()


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise every transport or decoding error as `Unavailable`."""
    try:
        yield
    except InputError:
        raise
    except requests.exceptions.SSLError as error:
        raise Denied("the PACS's certificate cannot be verified. Name its CA's file in REQUESTS_CA_BUNDLE.") from error
    except requests.HTTPError as error:
        status_code = error.response.status_code
        message = f"the PACS responded with HTTP {status_code}. Check its DICOMweb root and its log."
        raise HttpStatusError(message, status_code) from error
    except (requests.exceptions.ChunkedEncodingError, InvalidDicomError, *_DECODING_ERRORS) as error:
        raise IncompleteResponseError("the PACS's response is truncated or is not DICOMweb. Check its root.") from error
    except OSError as error:
        raise Unavailable("the PACS does not answer, or closed the connection. Run again when it is back.") from error


def _validate_body(response: requests.Response) -> None:
    """Reject a login page, and a multipart body without its closing delimiter, which dicomweb-client accepts."""
    content_type = response.headers.get("Content-Type", "").lower()
    if content_type.startswith("text/html") and response.content.lstrip().startswith(b"<"):
        raise Denied("the PACS responded with an HTML page, such as a login page. Check its root and the credentials.")
    if content_type.startswith("multipart/") and "boundary=" in content_type:
        boundary = content_type.partition("boundary=")[2].partition(";")[0].strip('" ')
        if f"--{boundary}--".encode() not in response.content[-1024:].lower():
            raise IncompleteResponseError("the download from the PACS is truncated. Run again.")
