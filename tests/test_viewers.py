"""The OHIF inside MONAI Label, in Chromium, on a real Orthanc."""

import re
from urllib.parse import unquote

import numpy as np
import pytest
from playwright.sync_api import expect
from support import PLACES, assert_at, chest_with, free_port, visit
from test_label import started
from test_odd_series import breathing_in_turns, numbered
from test_pacs import upload

from data_prep.reading.discovery import read_scan
from nodule_cad.cli import main
from nodule_cad.store.layout import PARTS, PIPELINE
from nodule_cad.tools.orthanc import program, running

pytestmark = [pytest.mark.label, pytest.mark.skipif(not program(), reason="needs Orthanc")]
PAINTED = """() => {
    const [{segmentationId}] = services.segmentationService.getSegmentations();
    const {voxelManager, imageData} = services.segmentationService.getLabelmapVolume(segmentationId), places = [];
    voxelManager.getCompleteScalarDataArray().forEach((value, index) => {
        if (value) places.push([...imageData.indexToWorld(voxelManager.toIJK(index))]);
    });
    return places;
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One patient whose scan lacks the lung bases, with our results, and another whose scan lacks some slices."""
    folder, chest = tmp_path_factory.mktemp("viewers"), chest_with({"creeping": 16})
    with running(folder / "orthanc", free_port()) as orthanc:
        upload(orthanc.url, visit(chest.crop((slice(40, None), slice(None), slice(None))), 2023))
        assert main(["pacs", orthanc.url, "--send", "-o", str(folder / "out")]) == 0
        other = visit(chest, 2021, PatientID="another")
        upload(orthanc.url, other[:50] + other[53:])
        with started(folder, orthanc.url) as server:
            server.pacs_url = orthanc.url
            yield server


@pytest.fixture
def ohif(server, browser):
    page = browser.new_page(viewport={"width": 1300, "height": 750})
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)

    def open_in(mode):
        page.goto(f"{server.url}/ohif/{mode}?StudyInstanceUIDs=1.2.2023")
        expect(page.get_by_text("Mar 1, 2023").first).to_be_visible()
        return page

    yield open_in
    page.close()


def test_the_pipeline_paints_the_nodule_and_its_warning_is_shown(ohif):
    page = ohif("monai-label")
    page.locator(".monaiLabelPanel .actionButton").first.click()
    page.locator(".modelSelector select").first.select_option(PIPELINE)
    page.wait_for_function("services.segmentationService.getSegmentations().length")
    page.locator(".modelSelector button").first.click()
    expect(page.locator("#nodule-cad-notice")).to_contain_text("Part of the lungs lies outside the scan")
    page.wait_for_function(f"({PAINTED})().length", polling=500)
    assert np.mean(page.evaluate(PAINTED), axis=0) == pytest.approx(PLACES["creeping"], abs=1.5)
    expect(page.get_by_text("01-Mar-2021")).to_have_count(0)  # The other patient's study.


def test_our_seg_and_sr_open(ohif):
    page = ohif("viewer")
    page.get_by_text("Lung nodule report").dblclick()
    expect(page.get_by_text(re.compile(r"\(3[1-3]/76\)"))).to_be_visible()  # It goes to the nodule's slice.
    page.get_by_text("Lung nodules (research").dblclick()
    page.locator("[data-cy=yes-hydrate-btn]").click()
    page.wait_for_function("services.segmentationService.getSegmentations()[0]?.segments[1].label === 'Nodule 1'")
    expect(page.get_by_text("Error")).to_have_count(0)


def test_series_is_converted_by_our_reader_and_follows_the_pacs(server):
    chest = chest_with({"creeping": 16})
    images = visit(chest, 2019, PatientID="third", SliceThickness=5)
    upload(server.pacs_url, images[:40])
    assert read_converted(server, "1.2.2019.1").grid.shape[0] == 40
    upload(server.pacs_url, images[40:])
    assert np.array_equal(read_converted(server, "1.2.2019.1").numpy(), chest.numpy().clip(-1024, 3071))
    assert "5 mm thick" in unquote(server.infer(PARTS["detector"], "1.2.2019.1", "json").headers["Nodule-CAD-Warnings"])


def test_series_with_two_slice_steps_is_resampled_and_not_drawn_in_ohif(server):
    chest = chest_with({"creeping": 16})
    images = visit(chest, 2018, PatientID="fourth")
    upload(server.pacs_url, numbered(images[:40:2] + images[40:]))
    assert_at([box[:3] for box in server.boxes("1.2.2018.1")], [PLACES["creeping"]], 1.5)
    query, headers = {"image": "1.2.2018.1", "output": "image"}, {"Referer": f"{server.url}/ohif/monai-label"}
    response = server.call("POST", f"/infer/{PIPELINE}", params=query, headers=headers)
    assert response.status_code == 422 and "wrong slices" in response.json()["detail"]


def test_series_that_fails_a_voxel_check_is_refused(server):
    upload(server.pacs_url, breathing_in_turns(visit(chest_with({}), 2017, PatientID="fifth")))
    response = server.infer(PIPELINE, "1.2.2017.1", "image")
    assert response.status_code == 422 and "alternate between two" in response.json()["detail"]


def read_converted(server, series_uid):
    response = server.call("GET", "/datastore/image", params={"image": series_uid})
    assert response.status_code == 200, response.text
    (server.folder / "converted.nii.gz").write_bytes(response.content)
    return read_scan(server.folder / "converted.nii.gz").volume


def test_a_series_with_missing_slices_is_refused_and_our_seg_is_no_label(server):
    refused = server.infer(PIPELINE, "1.2.2021.1", "image")
    assert refused.status_code == 422 and "slices are missing" in refused.json()["detail"]
    assert server.call("GET", "/datastore/").json()["completed"] == 0
