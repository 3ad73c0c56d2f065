"""The DICOMweb client against the faults and vendor behaviours of a mock PACS."""

import io

import pytest
import torch
from mock_pacs import MockPacs
from support import slices_of

from data_prep.errors import Unavailable
from data_prep.geometry import Grid
from data_prep.reading import archive
from data_prep.reading.archive import Archive
from data_prep.volume import Volume
from nodule_cad.cli import main


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(archive, "RETRIES", archive.RETRIES.new(backoff_factor=0))


def make_series(shape=(3, 16, 16)):
    volume = Volume(torch.zeros(shape, dtype=torch.int16), Grid.axial(shape, (0, 0, 0), torch.ones(3).numpy()))
    return slices_of(volume, StudyInstanceUID="1.2", SeriesInstanceUID="1.2.3")


def add_studies(pacs, dates):
    (dataset,) = make_series((1, 2, 2))
    for index, date in enumerate(dates):
        dataset.update(dict.fromkeys(("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"), f"1.3.{index}"))
        dataset.StudyDate = date
        pacs.add_instances([dataset])


def encode_files(datasets):
    files = {}
    for dataset in datasets:
        dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
        files[dataset.SOPInstanceUID] = buffer.getvalue()
    return files


@pytest.mark.parametrize(
    ("options", "study_count"),
    [
        ({"vendor": "azure"}, 200),
        ({"vendor": "azure"}, 230),
        ({"vendor": "dcm4chee", "max_page_size": 7}, 30),
        ({"vendor": "dcm4chee", "max_page_size": 7, "supports_offset": False}, 30),
        ({"max_page_size": 50, "supports_offset": False}, 70),
    ],
)
def test_search_returns_every_study(options, study_count):
    with MockPacs(**options) as pacs:
        add_studies(pacs, [f"{2000 + index % 6}0101" for index in range(study_count)])
        studies, is_truncated = Archive(pacs.url).search_ct_studies()
    assert len(studies) == study_count and not is_truncated


def test_list_that_stays_truncated_is_an_error(tmp_path, capsys, stub_networks):
    with MockPacs(vendor="dcm4chee", max_page_size=3, supports_offset=False) as pacs:
        add_studies(pacs, ["20200101"] * 4 + ["20210101"])
        assert main(["pacs", pacs.url, "-o", str(tmp_path)]) == 1
    assert "Warning: 299" in capsys.readouterr().err and "1.3.4" in (tmp_path / "scans.csv").read_text()


@pytest.mark.parametrize("options", [{"vendor": "azure"}, {"reports_counts": False, "max_page_size": 2}])
def test_instances_are_counted(options):
    with MockPacs(**options) as pacs:
        pacs.add_instances(make_series())
        client = Archive(pacs.url)
        pacs.inject_fault("empty_series_list", count=2)
        (series,) = client.search_series(client.find_ct_study("1.2"))
        assert client.count_instances("1.2", series) == 3
        assert bool(pacs.get_requests("instances")) != pacs.reports_counts


@pytest.mark.parametrize("vendor", ["generic", "aws"])
@pytest.mark.parametrize(
    "fault", ["truncated_download", "truncated_instance", "dropped_connection", "missing_instance"]
)
def test_incomplete_download_is_retried(vendor, fault):
    datasets = make_series()
    with MockPacs(vendor=vendor) as pacs:
        pacs.add_instances(datasets)
        pacs.inject_fault(fault, count=2)
        retrieved = Archive(pacs.url).retrieve_series("1.2", "1.2.3", 3)
        assert [dataset.PixelData for dataset in retrieved] == [dataset.PixelData for dataset in datasets]
        pacs.inject_fault(fault)
        with pytest.raises(Unavailable):
            Archive(pacs.url).retrieve_series("1.2", "1.2.3", 3)


@pytest.mark.parametrize("vendor", ["generic", "azure"])
def test_retried_stow_repeats_a_large_body(vendor):
    with MockPacs(vendor=vendor) as pacs:
        pacs.inject_fault("stow_outage", count=1)
        Archive(pacs.url).store_instances(encode_files(make_series((2, 600, 600))))
        first, second = pacs.get_requests("store")
        assert first.body_size == second.body_size > 10**6 and len(pacs.get_instances()) == 2


@pytest.mark.parametrize("vendor", ["dcm4chee", "azure"])
@pytest.mark.parametrize("content_type", ["application/dicom+json; charset=utf-8", "application/dicom+xml"])
def test_stow_response_distinguishes_failure_from_duplicate(vendor, content_type):
    files = encode_files(make_series((2, 4, 4)))
    with MockPacs(vendor=vendor, stow_content_type=content_type) as pacs:
        client = Archive(pacs.url)
        pacs.inject_fault("stow_partial", count=1)
        with pytest.raises(Unavailable, match=r"HTTP 202\) lists 1 of 2"):
            client.store_instances(files)
        client.store_instances(files)  # Azure: 202 with one duplicate.
        client.store_instances(files)  # Azure: 409 with two.
        assert len(pacs.get_instances()) == 2
