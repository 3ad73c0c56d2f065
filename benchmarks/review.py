"""How fast the review page answers in Chromium, and how fast an index of 10,000 scans is written and opened."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright

from nodule_cad.engines.cohort import Cohort
from nodule_cad.writers.index import index_page

# From a turn of the wheel until that view's next slice has been decoded, in milliseconds.
SCROLL = """async name => {
    const figure = document.querySelector(name), image = figure.querySelector("image"), times = [];
    for (let count = 0; count < 30; count++) {
        const loaded = new Promise(done => image.addEventListener("load", done, {once: true}));
        const began = performance.now();
        figure.querySelector("svg").dispatchEvent(new WheelEvent("wheel", {deltaY: 1}));
        await loaded;
        times.push(performance.now() - began);
        await new Promise(done => setTimeout(done, 30));
    }
    return times;
}"""


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def report(name: str, times: list[float]) -> None:
    print(f"{name}: median {np.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f}, {len(times)} times)")


def review(page: Page, output: Path, scan: str) -> None:
    def press(key: str) -> None:
        page.keyboard.press(key)
        page.wait_for_selector("body[aria-busy=false]")

    with subprocess.Popen([sys.executable, "-m", "nodule_cad", "review", output], stdout=subprocess.PIPE) as server:
        try:
            link = re.findall(r"http\S+", server.stdout.readline().decode())[0]
            report("opening", [timed(lambda: (page.goto(f"{link}{scan}/review"), page.wait_for_selector(".chosen")))])
            for plane in ("axial", "coronal", "sagittal"):
                report(f"{plane} slice", page.evaluate(SCROLL, f".view.{plane}"))
            report("correction", [timed(lambda key=key: press(key)) for key in "ru" * 5])
        finally:
            server.kill()


def large_index(page: Page, output: Path) -> None:
    outcomes = [outcome for outcome in Cohort(output).outcomes() if outcome.result]
    many = [replace(outcomes[n % len(outcomes)], patient=f"P{n // 3}") for n in range(10_000)]
    report("index of 10,000, written", [timed(lambda: (output / "large.html").write_text(index_page(many)))])
    report("opened", [timed(lambda: page.goto((output / "large.html").as_uri()))])
    report("filtered", [timed(lambda n=n: page.locator("[name=words]").fill(f"P{n}")) for n in range(1, 6)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="an output folder of detect. A copy of it is corrected")
    parser.add_argument("scan", help="the seriesuid of a scan with findings")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        output = shutil.copytree(given.output, Path(folder) / "out")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(120_000)
        review(page, output, given.scan)
        large_index(page, output)


if __name__ == "__main__":
    main()
