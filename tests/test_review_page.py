"""The review page in Chromium, with stubbed networks: each action reaches its target, and no input is lost."""

import math
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Thread

import pytest
import requests
from playwright.sync_api import expect
from stub_networks import SITES, get_series_uid, write_visit
from support import rows

from nodule_cad import Result
from nodule_cad.cli import main
from nodule_cad.tools.desk import Desk
from nodule_cad.tools.review.graceful_server import GracefulServer
from nodule_cad.tools.review.server import make_app
from nodule_cad.tools.review.session import Session

pytestmark = [pytest.mark.screening, pytest.mark.usefixtures("module_stub_networks")]
expect.set_options(timeout=60_000)

SCAN_ID = get_series_uid(2023)
# LARGE and SMALL share their axial and coronal slices. MISSED is 4 mm above that axial slice.
LARGE, MEDIUM, SMALL, MISSED = SITES["right_upper"], SITES["left_lower"], SITES["left_upper"], (-42.0, -14.0, 24.0)
SIZES_MM = {LARGE: 18, MEDIUM: 10, SMALL: 6, MISSED: 8}


@pytest.fixture(scope="module")
def original_output(tmp_path_factory, module_stub_networks):
    root = tmp_path_factory.mktemp("review")
    write_visit(root / "in" / "first", SIZES_MM, year=2023, missed=[MISSED])
    write_visit(root / "in" / "second", {}, year=2023, patient=1)
    assert main(["detect", str(root / "in"), "-o", str(root / "out"), "--outputs", "tables,report"]) == 0
    return root / "out"


@pytest.fixture
def output_directory(original_output, tmp_path):
    return shutil.copytree(original_output, tmp_path / "out")


@pytest.fixture
def start_server():
    """Return a function that serves an output directory in this process and returns the root URL."""
    started = []

    def serve_directory(directory):
        session = Session(Desk(directory))
        server = GracefulServer("127.0.0.1", 0, make_app(session, "token"))
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        started.append((server, session))
        return f"http://127.0.0.1:{server.port}/token/"

    yield serve_directory
    for server, session in started:
        server.shutdown()
        server.wait_for_requests()
        session.close()


@pytest.fixture
def review_page(page, output_directory, start_server):
    page.goto(f"{start_server(output_directory)}{SCAN_ID}/review")
    expect(page.locator(".chosen .category")).to_have_text("4B")
    wait_for_slices(page)
    return page


def wait_for_slices(page):
    page.wait_for_function("() => views.every(view => view.figure.hidden || view.shown === addressOf(view))")


def wait_for_save(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def get_pixel(page, plane, position):
    wait_for_slices(page)
    x, y, z = position
    point = {"axial": (x, y), "prior": (x, y), "coronal": (x, -z), "sagittal": (y, -z)}[plane]
    return page.locator(f".view.{plane} svg").evaluate(
        "(svg, [x, y]) => (p => [p.x, p.y])(new DOMPoint(x, y).matrixTransform(svg.getScreenCTM()))", point
    )


def find_site(position):
    return min(SIZES_MM, key=lambda site: math.dist(site, position))


def get_selected_site(page):
    return find_site(page.locator(".chosen").evaluate("item => JSON.parse(item.dataset.place)"))


def load_result(output_directory):
    return Result.load(output_directory / SCAN_ID / "findings.json")


def load_findings(output_directory):
    result = load_result(output_directory)
    return {find_site(finding.center_lps_mm): finding for finding in (*result.findings, *result.rejected)}


def load_reviews(output_directory):
    return {site: finding.review for site, finding in load_findings(output_directory).items() if finding.review}


def hold_saves(page):
    """Hold the page's next correction request. Return a function that releases it and all later ones."""
    page.evaluate("""() => {
        const original = fetch, released = new Promise(resolve => window.releaseSaves = resolve);
        window.fetch = async (url, options) => (options?.method === "POST" && await released, original(url, options));
    }""")
    return lambda: page.evaluate("releaseSaves()")


def press_keys(page, keys):
    for key in keys:
        page.keyboard.press(key)


def test_click_selects_the_nodule_in_each_view_also_after_renumbering(review_page, output_directory):
    page = review_page
    for plane, site in (("coronal", SMALL), ("axial", LARGE), ("axial", SMALL)):
        page.mouse.click(*get_pixel(page, plane, site))
        assert get_selected_site(page) == site
    page.keyboard.press("r")
    wait_for_save(page)
    assert load_reviews(output_directory) == {SMALL: "rejected"}

    page.mouse.click(*get_pixel(page, "sagittal", (0, -30, -20)))
    page.keyboard.press("r")
    expect(page.locator("#hint")).to_contain_text("no nodule is selected")
    page.keyboard.press("o")  # Hidden outlines remain clickable.
    page.mouse.click(*get_pixel(page, "sagittal", LARGE))
    page.keyboard.press("r")
    wait_for_save(page)
    assert get_selected_site(page) == MEDIUM and load_findings(output_directory)[MEDIUM].number == 1
    page.keyboard.press("a")
    wait_for_save(page)
    assert load_reviews(output_directory) == {SMALL: "rejected", LARGE: "rejected", MEDIUM: "accepted"}


def test_shortcut_never_applies_to_a_nodule_that_is_out_of_view_or_not_under_the_pointer(review_page, output_directory):
    page = review_page
    press_keys(page, ["ArrowDown"] * 8 + ["r"])
    expect(page.locator("#hint")).to_contain_text("out of view")

    page.mouse.move(*get_pixel(page, "axial", SMALL))
    page.keyboard.press("r")
    expect(page.locator("#hint")).to_contain_text("under the pointer")
    assert get_selected_site(page) == SMALL and load_reviews(output_directory) == {}

    page.keyboard.press("n")  # The resting pointer must not override a selection by keyboard.
    wait_for_slices(page)
    page.keyboard.press("a")
    wait_for_save(page)
    assert load_reviews(output_directory) == {LARGE: "accepted"}

    page.locator(".finding").first.click(position={"x": 5, "y": 5})
    page.mouse.move(*get_pixel(page, "axial", MEDIUM))
    press_keys(page, ["ArrowDown"] * 14)
    wait_for_slices(page)
    page.keyboard.press("r")
    wait_for_save(page)
    assert load_reviews(output_directory) == {LARGE: "accepted", MEDIUM: "rejected"}


def test_clicks_on_a_mip_reach_the_depth_of_the_displayed_nodule(review_page, output_directory):
    page = review_page
    press_keys(page, ["m", "ArrowDown", "ArrowDown"])
    page.mouse.click(*get_pixel(page, "axial", SMALL))
    assert get_selected_site(page) == SMALL

    page.locator(".finding").first.click(position={"x": 5, "y": 5})
    page.keyboard.down("Shift")
    page.mouse.click(*get_pixel(page, "axial", MISSED))
    page.keyboard.up("Shift")
    wait_for_save(page)
    added = load_findings(output_directory)[MISSED]
    assert added.review == "added" and math.dist(added.mark.center_lps_mm, MISSED) < 2.5
    assert get_selected_site(page) == MISSED

    page.locator(".finding").first.click(position={"x": 5, "y": 5})
    page.keyboard.press("f")
    expect(page.locator("#message")).to_contain_text("within nodule 1")
    assert load_reviews(output_directory) == {MISSED: "added"}


def test_keys_during_a_save_apply_in_order_to_the_nodules_that_were_selected(review_page, output_directory):
    page = review_page
    release_saves = hold_saves(page)
    press_keys(page, "raru")
    assert get_selected_site(page) == SMALL
    press_keys(page, "d]r")
    expect(page.locator("#hint")).to_contain_text("r was not applied")
    release_saves()
    expect(page.locator("h1")).to_contain_text("second")
    assert load_reviews(output_directory) == {LARGE: "rejected", MEDIUM: "accepted", SMALL: "accepted"}
    assert load_result(output_directory).reviewed


def test_failed_save_cancels_later_keys_and_keeps_the_typed_value(review_page, output_directory):
    page = review_page
    release_saves, url = hold_saves(page), page.url
    page.locator(".chosen [name=size_mm]").fill("999")
    page.locator(".chosen").get_by_role("button", name="Accept").click()
    press_keys(page, "rd]")
    release_saves()
    expect(page.locator("#message")).to_contain_text(
        re.compile(r"Accept \(.*\), Reject \(.*\), Mark as reviewed\. .*200")
    )
    wait_for_save(page)
    page.keyboard.press("d")
    expect(page.locator("#hint")).to_contain_text("A correction was not saved")
    expect(page.locator(".draft [name=size_mm]")).to_have_value("999")
    assert page.url == url and load_result(output_directory).revision == 0


@pytest.mark.parametrize("control", ["Accept", "Mark as reviewed", "Next scan", "Change"])
def test_typed_size_is_saved_by(control, review_page, output_directory):
    page = review_page
    page.locator(".chosen [name=size_mm]").clear()
    page.keyboard.type("12,5")
    page.locator("button:visible, a").filter(has_text=control).click()
    if control == "Next scan":
        expect(page.locator("h1")).to_contain_text("second")
    else:
        wait_for_save(page)
    assert load_findings(output_directory)[LARGE].size_mm == 12.5
    assert load_result(output_directory).reviewed == (control == "Mark as reviewed")


def test_typed_values_survive_navigation_and_rendering_and_invalid_ones_block_sign_off(review_page, output_directory):
    page = review_page
    page.locator(".chosen [name=texture]").select_option("ground-glass")
    page.get_by_role("button", name="Next").click()
    release_saves = hold_saves(page)
    page.keyboard.press("r")
    page.locator(".finding").last.click(position={"x": 5, "y": 5})
    page.locator(".chosen [name=size_mm]").fill("7")
    release_saves()
    wait_for_save(page)
    page.keyboard.type(".5d")  # The field keeps the focus, so "d" is text.
    expect(page.locator(".chosen [name=size_mm]")).to_have_value("7.5d")
    page.get_by_role("button", name="Mark as reviewed").click()
    assert page.locator("body").get_attribute("aria-busy") == "false"
    page.keyboard.press("Backspace")
    page.get_by_role("button", name="Mark as reviewed").click()
    wait_for_save(page)
    findings = load_findings(output_directory)
    assert (findings[LARGE].texture, findings[MEDIUM].review, findings[SMALL].size_mm) == (
        "ground-glass",
        "rejected",
        7.5,
    )
    assert load_result(output_directory).reviewed


def test_shortcut_after_a_choice_by_mouse_saves_that_choice(review_page, output_directory):
    page, lobe = review_page, review_page.locator(".chosen [name=lobe]")
    lobe.focus()
    for event_type in ("pointerdown", "pointerup"):  # Playwright cannot click in a native drop-down list.
        lobe.dispatch_event(event_type)
    lobe.select_option("RML")
    page.keyboard.press("a")
    wait_for_save(page)
    assert load_findings(output_directory)[LARGE].lobe == "RML"


def test_shortcuts_ignore_modifiers_and_auto_repeat_and_follow_the_keyboard_layout(review_page, output_directory):
    page = review_page
    for modifier in ("Alt", "Control", "Meta", "Shift", "Control+Alt"):
        press_keys(page, [f"{modifier}+KeyD", f"{modifier}+KeyR"])
    for event in ({"key": "d", "modifierAltGraph": True}, {"key": "d", "isComposing": True}, {"key": "e"}):
        page.dispatch_event("body", "keydown", {"code": "KeyD", **event})
    assert page.locator("body").get_attribute("aria-busy") is None

    for _ in range(3):
        page.keyboard.down("r")
    page.keyboard.up("r")
    page.dispatch_event("body", "keydown", {"key": "\N{CYRILLIC SMALL LETTER EF}", "code": "KeyA"})
    wait_for_save(page)
    assert load_reviews(output_directory) == {LARGE: "rejected", MEDIUM: "accepted"}

    page.dispatch_event("body", "keydown", {"key": "A", "code": "KeyQ"})  # AZERTY with Caps Lock.
    page.dispatch_event("body", "keydown", {"key": "]", "code": "Digit9", "ctrlKey": True, "altKey": True})  # QWERTZ.
    expect(page.locator("h1")).to_contain_text("second")
    assert load_reviews(output_directory)[SMALL] == "accepted" and not load_result(output_directory).reviewed


def test_uncompared_prior_nodule_is_shown_on_every_page_until_a_reader_resolves_it(page, start_server, tmp_path):
    write_visit(tmp_path / "in" / "baseline", {"right_upper": 18}, year=2022)
    # Another anatomy under the same PatientID does not match around the nodule.
    write_visit(
        tmp_path / "in" / "follow-up", {}, year=2023, patient=1, PatientID="patient-0-id", PatientName="Secret^Name0"
    )
    main(["detect", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--follow-up", "--outputs", "tables,report"])
    page.goto(start_server(tmp_path / "out"))
    page.locator("[name=state]").select_option("not compared")
    expect(page.locator("tbody tr").filter(has_text="follow-up")).to_contain_text(
        re.compile(r"4B.*Not compared: 1\d\.\d\smm", re.S)
    )
    page.get_by_role("link", name="follow-up").click()
    expect(page.locator(".summary")).to_contain_text("Prior nodules not compared: 1.")
    page.get_by_role("link", name="Report").click()
    expect(page.locator(".gone h2")).to_have_text("In the prior scan only 4B not compared")
    page.go_back()

    page.locator(".prior-only").click()
    expect(page.locator(".chosen")).to_contain_text("position in this scan is uncertain")
    page.get_by_role("button", name="Resolved").click()
    expect(page.locator(".prior-only")).to_contain_text("resolved by a reader")
    expect(page.locator(".summary .category")).not_to_contain_text("4B")
    page.get_by_role("button", name="Undo here").click()
    expect(page.locator(".summary .category")).to_have_text("Lung-RADS 4B")


def test_non_axial_size_names_its_plane_and_its_calipers_lie_on_the_nodule(page, start_server, tmp_path):
    for year in (2022, 2023):
        write_visit(tmp_path / "in" / str(year), {"right_upper": (8, 6, 20)}, year=year)
    main(["detect", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--follow-up", "--outputs", "tables,report"])
    page.goto(f"{start_server(tmp_path / 'out')}{SCAN_ID}/review")
    expect(page.locator(".finding")).to_contain_text("mm (coronal)")
    page.mouse.click(*get_pixel(page, "prior", (0, 0, 0)))
    assert page.locator(".chosen").count() == 0
    page.mouse.click(*get_pixel(page, "prior", LARGE))
    assert get_selected_site(page) == LARGE

    page.get_by_role("link", name="Report").click()
    expect(page.locator("#findings")).to_contain_text("mm (coronal)")
    expect(page.locator(".look figcaption")).to_contain_text(["2022-03-01, coronal", "2023-03-01, coronal"])
    box = page.locator(".look path").last.evaluate(
        "path => (({x, y, width, height}) => [x + width / 2, y + height / 2, height])(path.getBBox())"
    )
    assert box == pytest.approx([64, 64, 20 / 48 * 128], abs=6)  # The image is 48 mm and 128 pixels wide.


# Runs `review` with a save that reports on stdout when it has begun, and then waits for a line on stdin.
_REVIEW_WITH_PAUSED_SAVE = """
import sys
from stub_networks import install_stubs
from nodule_cad.cli import main
from nodule_cad.store.corrections import Corrections

def save_and_pause(*arguments, save=Corrections.save):
    save(*arguments)
    print("saving", flush=True)
    sys.stdin.readline()

Corrections.save = save_and_pause
with install_stubs():
    sys.exit(main(["review", sys.argv[1]]))
"""


def test_stop_signals_during_a_save_leave_the_outputs_complete(output_directory):
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{_REVIEW_WITH_PAUSED_SAVE}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        ThreadPoolExecutor(1) as executor,
        requests.Session() as client,
        subprocess.Popen([sys.executable, "-c", script, output_directory], **pipes) as server,
    ):
        try:
            url = next(match[0] for line in server.stdout if (match := re.search(r"http://\S+", line))) + SCAN_ID
            client.trust_env = False
            body = {"action": "reject", "place": LARGE, "version": client.get(f"{url}/state").json()["version"]}
            response = executor.submit(client.post, f"{url}/corrections", json=body)
            assert server.stdout.readline() == "saving\n"
            server.send_signal(signal.SIGINT)
            assert "Completing the active requests" in server.stdout.readline()
            server.send_signal(signal.SIGINT)
            server.send_signal(signal.SIGTERM)
            assert server.communicate("\n", timeout=120)[0] == ""
        finally:
            server.kill()
        assert server.returncode == 0 and response.result().status_code == 200
    assert [(row["status"], row["lung_rads"]) for row in rows(output_directory / "scans.csv")] == [
        ("ok", "4A"),
        ("ok", "1"),
    ]
