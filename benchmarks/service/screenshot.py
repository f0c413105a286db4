"""Takes the README's picture of the dashboard, from a service that is running or from a copy of an SQLite store."""

import argparse
import contextlib
import io
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, sync_playwright

from benchmarks.harness.processes import ROOT, Command

WIDTH, HEIGHT = 1280, 860


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """The browser on the PATH, headless."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-gpu", "--disable-quic"])
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def serving(store: Path) -> Iterator[str]:
    """The address of a service without workers, on a copy of the store."""
    with tempfile.TemporaryDirectory(prefix="warmtune-screenshot-") as home:
        original = sqlite3.connect(f"{store.resolve(strict=True).as_uri()}?mode=ro", uri=True)
        with contextlib.closing(original), contextlib.closing(sqlite3.connect(Path(home, "history.sqlite"))) as copy:
            original.backup(copy)
        with Command("serve", "--no-worker", "--port", "0", settings={"home": home, "log_level": "warning"}) as server:
            yield server.url


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a service's URL, or a history.sqlite; neither may need a token")
    parser.add_argument("--page", default="/")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "docs/dashboard.png")
    arguments = parser.parse_args()
    source = arguments.source
    with contextlib.nullcontext(source) if "://" in source else serving(Path(source)) as url, chromium() as browser:
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}, device_scale_factor=1.5)
        page.goto(url.rstrip("/") + arguments.page)
        for chart in page.locator(".chart").all():
            chart.locator(".legend").wait_for()
        breakdown = page.query_selector("#breakdown")
        box = breakdown.bounding_box() if breakdown else None
        height = box["y"] + box["height"] + 11 if box else HEIGHT  # the front page ends with its tables of savings
        shot = page.screenshot(full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": height})
    picture = Image.open(io.BytesIO(shot))
    picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=2).save(arguments.output, optimize=True)
    print(f"{arguments.output}: {arguments.output.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
