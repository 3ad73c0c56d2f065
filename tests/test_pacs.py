"""`nodule-cad pacs` against a real Orthanc on 127.0.0.1."""

import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pydicom
import pytest
import requests
from stub_networks import make_visit
from support import PLACES, around_nodule, chest_with, free_port, nearest, rows, slices_of, table, visit, write_series
from test_dicomweb_client import encode_files

from data_prep.errors import InputError, Unavailable
from data_prep.reading import archive, archive_http
from data_prep.reading.archive import Archive, value
from nodule_cad import Result
from nodule_cad.cli import main
from nodule_cad.tools.orthanc import program, running

pytestmark = [pytest.mark.screening, pytest.mark.skipif(not program(), reason="needs Orthanc")]


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(archive, "RETRIES", archive.RETRIES.new(backoff_factor=0.01))


@pytest.fixture
def url(tmp_path):
    with running(tmp_path / "orthanc", free_port()) as orthanc:
        yield orthanc.url


@pytest.fixture(scope="module")
def years():
    return {year: visit(chest_with({"creeping": size}, year), year) for year, size in ((2022, 7), (2023, 10))}


def upload(url, datasets):
    Archive(url).store_instances(encode_files(datasets))


def results_in(url):
    """Each SEG and SR, as its modality and study."""
    client = Archive(url)
    pairs = (
        (value(series, "Modality"), study.uid) for study in list_studies(url) for series in client.search_series(study)
    )
    return sorted(pair for pair in pairs if pair[0] != "CT")


def list_studies(url):
    return Archive(url).search_ct_studies()[0]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_study_is_followed_with_its_priors_and_sent_once(url, years, tmp_path, monkeypatch):
    whole = chest_with({"creeping": 10}, 2023)
    thick = visit(whole.crop((slice(None, None, 3), slice(None), slice(None))), 2023, 2)
    short_series = slices_of(
        whole.crop((slice(9), slice(None), slice(None))),
        PatientID="4711-id",
        StudyDate="20200101",
    )
    upload(url, [*years[2022], *years[2023], *thick, *short_series, *visit(whole, 2021, PatientID="4711-id2")])
    fetched, images = [], Archive.retrieve_series
    monkeypatch.setattr(Archive, "retrieve_series", lambda self, *uids: fetched.append(uids[1]) or images(self, *uids))
    command, out = ["pacs", url, "--study", "1.2.2023", "--send", "-o"], tmp_path / "out"
    assert main([*command, str(out)]) == 0
    assert fetched == ["1.2.2022.1", "1.2.2023.1"]
    assert [row["status"] for row in rows(out / "scans.csv")] == ["ok", "ok", "skipped", "skipped"]
    assert (
        nearest(Result.load(out / "1.2.2023.1/findings.json").findings, PLACES["creeping"]).change.status == "growing"
    )
    sent = [(kind, f"1.2.{year}") for kind in ("SEG", "SR") for year in years]
    assert results_in(url) == sent
    assert len({pydicom.dcmread(file).SegmentSequence[0].TrackingUID for file in out.glob("*/seg.dcm")}) == 1
    assert sum(file.stat().st_size for file in (out / ".nodule-cad").rglob("*")) < 300_000, "no images are kept"
    assert not [file for file in out.glob("*.*") if file.is_file() and url in file.read_text()]

    assert main([*command, str(out)]) == 0 and len(fetched) == 2
    (out / "1.2.2023.1" / "findings.json").unlink()
    assert main([*command, str(out)]) == 0 and (out / "1.2.2023.1" / "findings.json").exists()
    assert main([*command, str(tmp_path / "elsewhere")]) == 0 and results_in(url) == sent
    assert main(["correct", str(out), table(tmp_path / "c.csv", "seriesuid,action", "1.2.2023.1,reviewed")]) == 0
    assert main([*command, str(out)]) == 0
    assert results_in(url) == sorted([*sent, ("SEG", "1.2.2023"), ("SR", "1.2.2023")])


def test_corrections_in_orthanc_are_applied(url, tmp_path, stub_networks):
    """Orthanc keeps a study's attributes while one of our results remains in it, and files it under each PatientID."""

    def replace_series(datasets):
        (match,) = requests.post(f"{root}/tools/lookup", data=datasets[0].SeriesInstanceUID, timeout=30).json()
        requests.delete(f"{root}{match['Path']}", timeout=30).raise_for_status()
        upload(url, datasets)
        assert main(command) == 0
        return [(row["patient"], row["date"], row["lung_rads"]) for row in rows(tmp_path / "out" / "scans.csv")]

    root = url.removesuffix("/dicom-web")
    command = ["pacs", url, "--send", "--header-ids", "--outputs", "tables,dicom", "-o", str(tmp_path / "out")]
    upload(url, make_visit(year=2022, PatientID="a"))
    assert main(command) == 0
    assert replace_series(make_visit(year=2022, PatientID="a", StudyDate="20220401")) == [("a", "2022-04-01", "1")]
    assert replace_series(make_visit(year=2022, PatientID="b")) == [("b", "2022-03-01", "1")]
    (study,) = list_studies(url)
    assert study.patient_id == "b" and value(study.matches[0], "NumberOfStudyRelatedSeries") == "3"
    (patient,) = requests.post(f"{root}/tools/lookup", data="b", timeout=30).json()
    modification = {"Replace": {"PatientID": "c"}, "Force": True}  # It also assigns new UIDs.
    requests.post(f"{root}{patient['Path']}/modify", json=modification, timeout=60).raise_for_status()
    requests.delete(f"{root}{patient['Path']}", timeout=30).raise_for_status()
    assert main(command) == 0 and [row["patient"] for row in rows(tmp_path / "out" / "scans.csv")] == ["c"]
    assert requests.post(f"{root}/tools/lookup", data="b", timeout=30).json() == []


@contextmanager
def watching(url, out, log):
    command = [sys.executable, "-m", "nodule_cad", "pacs", url, "--watch", "--send", "--settle", "3", "-o", out]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            wait_for(lambda: "Watching" in log.read_text())
            yield
            assert process.poll() is None, log.read_text()
        finally:
            process.kill()


def test_watching_waits_for_a_study_and_outlives_a_restart_of_either_side(years, tmp_path):
    port, out, log = free_port(), tmp_path / "out", tmp_path / "log"
    with watching(url := f"http://127.0.0.1:{port}/dicom-web", out, log):
        wait_for(lambda: "does not answer" in log.read_text())
        with running(tmp_path / "orthanc", port):
            for start in range(0, len(years[2022]), 12):  # It arrives over more than the time that it must rest.
                upload(url, years[2022][start : start + 12])
                time.sleep(0.5)
            wait_for(lambda: len(results_in(url)) == 2)
            assert log.read_text().count("Scans: 1 ok") <= 1 and rows(out / "scans.csv")[0]["message"] == ""
    first = (out / "1.2.2022.1" / "findings.json").stat().st_mtime_ns
    with running(tmp_path / "orthanc", port):
        upload(url, years[2023])
        with watching(url, out, log):
            wait_for(lambda: len(results_in(url)) == 4)
    assert [row["change"] for row in rows(out / "findings.csv")] == ["", "growing"]
    assert (out / "1.2.2022.1" / "findings.json").stat().st_mtime_ns == first


def test_half_a_study_and_an_outage_never_pass_for_a_result(url, years, tmp_path, monkeypatch):
    command = ["pacs", url, "--send", "-o", str(out := tmp_path / "out")]
    upload(url, years[2022][:40] + years[2022][60:])
    assert main(command) == 1 and "slices are missing" in rows(out / "scans.csv")[0]["message"] and not results_in(url)
    upload(url, years[2022][40:60] + years[2023])
    images = Archive.retrieve_series

    def from_a_dead_port(self, study, *arguments):
        return images(Archive(f"http://127.0.0.1:{free_port()}") if study == "1.2.2022" else self, study, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Archive, "retrieve_series", from_a_dead_port)
        assert main(command) == 1
    assert [row["status"] for row in rows(out / "scans.csv")] == ["failed", "failed"] and not results_in(url)
    assert main(command) == 0 and [row["change"] for row in rows(out / "findings.csv")] == ["", "growing"]


def test_two_thousand_small_studies_are_paged_through(phantom, tmp_path, capsys):
    (image,) = slices_of(phantom.crop((slice(0, 1), slice(0, 8), slice(0, 8))))
    with running(tmp_path / "orthanc", free_port()) as orthanc:
        for start in range(0, 2000, 100):
            lot = []
            for number in range(start, start + 100):
                lot.append(one := pydicom.Dataset(dict(image)))
                one.file_meta = pydicom.dataset.FileMetaDataset()
                one.file_meta.TransferSyntaxUID = image.file_meta.TransferSyntaxUID
                for index, keyword in enumerate(
                    ("PatientID", "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
                ):
                    del one[keyword]
                    setattr(one, keyword, f"1.{index}.{number}")
                del one.StudyDate
                one.StudyDate = f"{2000 + number % 20}0101"
            upload(orthanc.url, lot)
        command = ["pacs", orthanc.url, "-o", str(tmp_path / "out")]
        assert main(command) == 1
        assert len({row["seriesuid"] for row in rows(tmp_path / "out" / "scans.csv")}) == 2000
        assert main(command) == 0 and "Studies: 2000, none of them new" in capsys.readouterr().out
    with running(tmp_path / "orthanc", free_port(), LimitFindResults=600) as orthanc:
        assert len(list_studies(orthanc.url)) == 2000


def test_a_certificate_is_verified(tmp_path, monkeypatch):
    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    key, pem = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ("-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", key, "-out", pem]
    subprocess.run(command, check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        server.socket, url = context.wrap_socket(server.socket, True), f"https://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        try:
            with pytest.raises(Unavailable, match="certificate cannot be verified"):
                list_studies(url)
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
            assert list_studies(url) == []
        finally:
            server.shutdown()


def test_a_password_comes_from_the_environment_and_is_never_sent_in_the_clear(tmp_path, monkeypatch):
    with running(tmp_path, free_port(), RegisteredUsers={"ann": "sesame"}, AuthenticationEnabled=True) as orthanc:
        with pytest.raises(Unavailable, match=r"denies access \(HTTP 401\)"):
            list_studies(orthanc.url)
        monkeypatch.setenv(archive.USER, "ann")
        monkeypatch.setenv(archive.PASSWORD, "sesame")
        assert list_studies(orthanc.url) == []
    for address, cause in (("http://ann:sesame@127.0.0.1/", "root alone"), ("http://pacs.invalid/", "unencrypted")):
        with pytest.raises(InputError, match=cause) as refusal:
            Archive(address)
        assert "sesame" not in str(refusal.value)


def test_a_token_is_sent_and_a_busy_or_silent_archive_is_asked_again(monkeypatch):
    asked = []

    class Reluctant(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.headers["Authorization"])
            if len(asked) == 1:
                return time.sleep(1)
            self.send_response(503 if len(asked) == 2 else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv(archive.TOKEN, "abc")
    monkeypatch.setattr(archive_http, "TIMEOUT_SECONDS", 0.5)
    with ThreadingHTTPServer(("127.0.0.1", 0), Reluctant) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            assert list_studies(f"http://127.0.0.1:{server.server_port}") == []
        finally:
            server.shutdown()
    assert asked == ["Bearer abc"] * 3


def test_one_command_starts_a_test_archive(phantom, tmp_path):
    scan = write_series(slices_of(around_nodule(phantom)), tmp_path / "scan")
    command = [
        sys.executable,
        "-m",
        "nodule_cad",
        "test-archive",
        tmp_path / "orthanc",
        scan,
        "--port",
        str(free_port()),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert len(list_studies(url)) == 1
        finally:
            process.terminate()
    with pytest.raises(Unavailable, match="does not answer"):
        list_studies(url)
