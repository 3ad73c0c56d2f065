"""The review page, the report and the index, in Chromium."""

import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import requests
from playwright.sync_api import expect
from pypdf import PdfReader
from support import PLACES, chest_with, rows, visit, write_series

from data_prep.reading.discovery import UNREAD_FORMAT
from nodule_cad import Detector, Outcome, Result
from nodule_cad.writers.index import PAGE, index_page

pytestmark = pytest.mark.screening
expect.set_options(timeout=60_000)
SCAN, PHONE = "1.2.2023.1", {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for year, sizes in {2022: {"creeping": 7, "hiding": 9}, 2023: {"creeping": 20, "hiding": 9, "behind": 7}}.items():
        write_series(visit(chest_with(sizes, year), year), folder / "in" / f"<b>chest {year}")
    Detector().run(folder / "in", folder / "out", follow_up=True)
    return folder / "out"


@contextmanager
def reviewing(out):
    with subprocess.Popen(
        [sys.executable, "-m", "nodule_cad", "review", out], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/\S+/", server.stdout.readline())[0]
        finally:
            server.kill()


def press(page, key):
    page.keyboard.press(key)
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_report_lists_the_worst_first_and_each_ring_leads_to_its_nodule(out, page):
    page.goto((out / "index.html").as_uri())
    page.get_by_role("link", name="<b>chest 2023").click()
    expect(page.locator("h1")).to_have_text("<b>chest 2023")
    assert page.locator("#findings .category").all_inner_texts() == ["4B", "4A", "3"]
    for label in page.locator(".overview a text").all():
        for part in (label, label.locator("../*[1]")):
            page.evaluate("location.hash = ''")
            part.click()
            assert page.url.endswith(f"#nodule-{label.text_content()}")
    largest = page.locator("section[id^=nodule]").first.locator("figure").first
    outline = largest.locator("path").evaluate("path => [path.getBBox().y, path.getBBox().y + path.getBBox().height]")
    assert outline[0] > 128 and outline[1] < 12 * 128, "the first and the last slice lie beyond it"
    page.context.grant_permissions(["clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    assert re.match(
        r"Nodule \d: [\d.]+ mm solid nodule in the \w+ \w+ lobe.*Lung-RADS 4B", page.evaluate("`${getSelection()}`")
    )
    page.set_viewport_size(PHONE)
    assert fits(page)
    page.get_by_role("link", name="All scans").click()
    assert fits(page) and page.get_by_role("link", name="<b>chest 2023").bounding_box()["height"] < 25


def test_each_printed_page_names_the_scan_and_shows_the_nodules_middle(out, page, tmp_path):
    page.goto((out / SCAN / "report.html").as_uri())
    caption = page.locator("output").first
    middle = caption.inner_text()
    page.locator("[type=range]").first.fill("6")
    assert re.fullmatch(r"\+[\d.]+ mm, slice \d+", caption.inner_text()) and middle.startswith("slice")
    page.pdf(path=tmp_path / "report.pdf")
    pages = [one.extract_text() for one in PdfReader(tmp_path / "report.pdf").pages]
    assert len(pages) > 1 and all("chest 2023" in text for text in pages)
    assert (
        f"axial {middle}" in "".join(pages) and "mm, slice" not in "".join(pages).split("Overview")[1].split("Then")[0]
    )


def test_an_index_of_ten_thousand_is_ordered_counted_and_filtered(out, page, tmp_path):
    result = Result.load(out / "1.2.2022.1" / "findings.json")

    def scan(name, size_mm=5.0, category="2", **changed):
        own = replace(result, findings=(replace(result.findings[0], size_mm=size_mm),), lung_rads=category)
        return Outcome(name, name, "ok", "", 1.0, replace(own, **changed), patient=f"of {name}")

    outcomes = [scan(f"scan{number}") for number in range(10_000)] + [scan("nodule", 16, "4B"), scan("mass", 42, "4B")]
    outcomes += [scan("thick", 0, "1", warnings=("Thick.",)), Outcome("", "ct.7z", "skipped", UNREAD_FORMAT)]
    (tmp_path / "index.html").write_text(index_page(outcomes))
    page.goto((tmp_path / "index.html").as_uri())
    names = page.locator("tbody:not([hidden]) td:nth-child(2)")
    assert [text.split()[0] for text in names.all_inner_texts()[:3]] == ["ct.7z", "mass", "nodule"]
    assert names.count() == PAGE and "Not searched: 1" in page.locator("#counts").inner_text()
    page.locator("[name=words]").fill("SCAN9876")
    assert names.all_inner_texts() == ["scan9876\nof scan9876"]
    page.locator("[name=words]").fill("")
    page.locator("[name=state]").select_option("1")
    expect(page.locator("tbody:not([hidden]) .category")).to_have_text("1, limited")
    expect(page.locator("tbody:not([hidden]) .category")).to_have_css("color", "rgb(138, 90, 0)")


def test_a_review_by_keys_and_clicks_outlives_a_second_tab_and_a_restart(out, page):
    with reviewing(out) as link:
        page.goto(link)
        page.get_by_role("link", name="<b>chest 2023").click()
        axial, prior = page.locator(".view.axial"), page.locator(".view.prior")
        expect(page.locator(".chosen .category")).to_have_text("4B")
        expect(prior.locator("figcaption")).to_contain_text("Prior: 2022-03-01")
        expect(axial.locator(".outlines path").first).to_be_visible()
        for change in (
            lambda: (axial.hover(), page.mouse.wheel(0, 100)),
            *(lambda key=key: page.keyboard.press(key) for key in "wm"),
        ):
            shown = axial.locator("image").get_attribute("href")
            change()
            expect(axial.locator("image")).not_to_have_attribute("href", shown)
        page.keyboard.press("o")
        expect(axial.locator(".outlines path").first).to_be_hidden()
        page.keyboard.press("o")

        (other := page.context.new_page()).goto(page.url)
        expect(other.locator(".chosen")).to_be_visible()
        press(page, "r")
        expect(page.locator(".summary .category")).to_have_text("Lung-RADS 4A")
        press(other, "a")
        expect(other.locator("#message")).to_contain_text("changed elsewhere")
        assert len(Result.load(out / SCAN / "findings.json").rejected) == 1 == other.locator("li.rejected").count()

        page.locator(".chosen [name=size_mm]").fill("3.5")
        page.locator(".chosen").get_by_role("button", name="Change").click()
        expect(page.locator(".summary .category")).to_have_text("Lung-RADS 3")
        page.locator("li.rejected").click()
        x, y = axial.locator("svg").evaluate(
            "(svg, [x, y]) => (p => [p.x, p.y])(new DOMPoint(x, y).matrixTransform(svg.getScreenCTM()))",
            PLACES["creeping"],
        )
        page.keyboard.down("Shift")
        page.mouse.click(x, y)
        page.keyboard.up("Shift")
        expect(page.locator(".summary .category")).to_have_text("Lung-RADS 4B")
        press(page, "u")
        press(page, "d")
        page.keyboard.press("]")
        expect(page.locator("h1")).to_contain_text("chest 2022")
        expect(page.locator(".chosen")).to_be_visible()
    page.keyboard.press("a")
    expect(page.locator("#message")).to_contain_text("does not answer")
    assert [(row["lung_rads"], row["reviewed"]) for row in rows(out / "scans.csv")] == [("4A", "false"), ("3", "true")]

    with reviewing(out) as new_link:
        page.set_viewport_size(PHONE)
        page.goto(f"{new_link}{SCAN}/review")
        expect(page.locator(".summary")).to_contain_text("Reviewed by a reader")
        assert page.locator("li.rejected").count() == 1 and fits(page)

        with requests.Session() as session:
            session.trust_env, root = False, new_link.rsplit("/", 2)[0]
            wish = {"action": "undo", "version": session.get(f"{new_link}{SCAN}/state").json()["version"]}
            refused = [
                session.get(f"{root}/"),
                session.get(f"{root}/{link.split('/')[3]}/"),
                session.get(new_link, headers={"Host": "elsewhere.example"}),
                session.post(
                    f"{new_link}{SCAN}/corrections", json=wish, headers={"Origin": "http://elsewhere.example"}
                ),
            ]
        assert [answer.status_code for answer in refused] == [403] * 4
