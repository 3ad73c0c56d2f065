"""The index's filters, counts and order, and the report's Copy button, in Chromium."""

import random
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect
from stub_networks import get_series_uid, write_visit

from nodule_cad import Outcome, Result
from nodule_cad.cli import main
from nodule_cad.writers.index import PAGE, index_page

pytestmark = pytest.mark.screening


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory, module_stub_networks):
    """Patient 0 has a 4B nodule, and a later series with a missing slice. Patient 1 has a category 3 nodule."""
    root = tmp_path_factory.mktemp("index")
    write_visit(root / "in" / "suspicious", {"right_upper": 18}, year=2022)
    (write_visit(root / "in" / "incomplete", {"right_upper": 18}, year=2023) / "020.dcm").unlink()
    write_visit(root / "in" / "other", {"left_upper": 7}, year=2022, patient=1)
    main(["detect", str(root / "in"), "-o", str(root / "out"), "--follow-up", "--outputs", "tables,report"])
    return root / "out"


@pytest.fixture(scope="module")
def make_outcome(output_directory):
    template = Result.load(output_directory / get_series_uid(2022) / "findings.json")

    def build_outcome(patient, year, category, *, size_mm=5.0, reviewed=False, primary=True):
        """A `category` of None gives a refused series."""
        name, identity = f"{patient}-{year}-{category}", {"patient": patient, "date": year and f"{year}-03-01"}
        if category is None:
            return Outcome(name, name, "refused", "Slices are missing.", primary=primary, **identity)
        findings = (replace(template.findings[0], size_mm=size_mm),)
        result = replace(template, findings=findings, lung_rads=category, reviewed=reviewed)
        return Outcome(name, name, "ok", "", 1.0, result, primary=primary, **identity)

    return build_outcome


def open_index(page, outcomes, directory):
    (directory / "index.html").write_text(index_page(outcomes))
    page.goto((directory / "index.html").as_uri())


def get_listed_patients(page):
    return page.locator("tbody:not([hidden])").evaluate_all("bodies => bodies.map(body => body.dataset.patient)")


def test_refused_series_does_not_hide_the_patients_category(output_directory, page):
    page.goto((output_directory / "index.html").as_uri())
    options = page.locator("[name=state] option").all_inner_texts()
    assert options == ["All", "not searched (1)", "Lung-RADS 4B (1)", "Lung-RADS 3 (1)"]
    page.locator("[name=state]").select_option("4B")
    page.get_by_label("Not reviewed").check()
    row = page.locator("tbody:not([hidden]) tr").filter(has_text="suspicious")
    assert "Diagnostic work-up" in row.inner_text() and row.get_attribute("class") is None


def test_filters_counts_and_order_cover_every_scan_of_random_patients(make_outcome, page, tmp_path):
    generator, outcomes, current = random.Random(0), [], {}
    for patient in (f"P{number}" for number in range(60)):
        for year in (2021, 2022, 2022, None)[: generator.randint(1, 4)]:
            is_primary = all((other.patient, other.date) != (patient, f"{year}-03-01") for other in outcomes)
            category = generator.choice([None, "2", "3", "4A", "4B"])
            values = {"size_mm": generator.uniform(3, 40), "reviewed": generator.random() < 0.7, "primary": is_primary}
            outcomes.append(outcome := make_outcome(patient, year, category, **values))
            scans = current.setdefault(patient, [])
            if year == 2022 and is_primary and category and scans[0].result:
                scans.clear()  # The 2021 exam was followed up.
            scans.append(outcome)
    open_index(page, outcomes, tmp_path)

    for state in ("not searched", "4B", "4A", "3", "2"):
        expected = {
            patient
            for patient, scans in current.items()
            if state in [scan.result.lung_rads if scan.result else "not searched" for scan in scans]
        }
        page.locator("[name=state]").select_option(state)
        assert set(get_listed_patients(page)) == expected
        assert page.locator("[name=state] :checked").inner_text().endswith(f"({len(expected)})")
    page.locator("[name=state]").select_option("")

    page.locator("[name=order]").select_option("size")
    sizes_mm = [
        max((scan.result.findings[0].size_mm for scan in current[patient] if scan.result), default=0)
        for patient in get_listed_patients(page)
    ]
    assert len(sizes_mm) == 60 and sizes_mm == sorted(sizes_mm, reverse=True)

    page.get_by_label("Not reviewed").check()
    expected = {outcome.patient for outcome in outcomes if not (outcome.result and outcome.result.reviewed)}
    assert set(get_listed_patients(page)) == expected


def test_refused_series_do_not_push_category_4_off_the_first_page(make_outcome, page, tmp_path):
    outcomes = [make_outcome(f"P{number}", 2022, None) for number in range(PAGE + 1)]
    outcomes += [make_outcome("alone", 2022, "4B"), make_outcome("both", 2022, "4A"), make_outcome("both", 2023, None)]
    open_index(page, outcomes, tmp_path)
    patients = get_listed_patients(page)
    assert (patients[0], patients[-1], len(patients)) == ("both", "alone", PAGE + 1)


def test_copy_works_over_plain_http_and_reports_a_failure(output_directory, browser):
    with browser.new_context() as context:
        page, origin = context.new_page(), "http://reports.test/"
        # The route answers every request, so nothing is sent to a network.
        page.route("**", lambda route: route.fulfill(path=output_directory / route.request.url.removeprefix(origin)))
        for patient in (0, 1):
            scan_id = get_series_uid(2022, patient)
            page.goto(f"{origin}{scan_id}/report.html")
            assert not page.evaluate("isSecureContext")
            page.get_by_role("button", name="Copy").click()
            expect(page.locator("#copy-status")).to_have_text("Copied.")
            page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
            page.keyboard.press("Control+V")
            expect(page.locator("textarea")).to_have_value(
                Result.load(output_directory / scan_id / "findings.json").paragraph
            )

        page.evaluate("() => { document.execCommand = () => false; }")
        page.get_by_role("button", name="Copy").click()
        expect(page.locator("#copy-status.alarm")).to_have_text(re.compile("Not copied"))
