"""The Chromium on PATH, driven by Playwright, and set to reach nothing but the pages that it is sent to."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--disable-lcd-text"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)


def link(cluster, account, *options):
    return cluster.cli("--as", account, "dashboard", "--link", *options).stdout.decode().strip()


OWN_PART = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(canvas.width - 2, 0, 1, canvas.height);
    let blue = 0;
    for (let at = 0; at < data.length; at += 4) blue += data[at + 2] > 220 && data[at] < 80;
    return blue / canvas.height;
}"""
"""How much of a chart's right edge has the colour of the account's first job."""
