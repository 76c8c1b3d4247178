"""Every section of the dashboard in Chromium, from a link in a new tab until it is complete.

A page is silent while it is incomplete and neither it nor the browser says that it is loading.
"""

import contextlib
import re
from functools import partial
from importlib.resources import files

import browser
from width.timing import Timing

VIEWS = {
    "hosts": ("", "has('#hosts-list canvas') && number('#cores-note') >= {host_count}"),
    "jobs": ("", "number('#jobs-pages', /of ([\\d,]+)/) >= {job_count}"),
    "job": ("&job={job}", "has('#why li') && has('#urgencies button') && text('#output')"),
    "host": ("&host={head}", "has('#host-now canvas') && text('#prices-note').length > 1"),
    "teams": ("&view=teams", "has('#teams-list tr')"),
}
"""For each section, its part of the address and what holds once it is complete."""
_WATCH = """
const has = (selector) => document.querySelector(selector);
const text = (selector) => has(selector)?.textContent ?? "";
const number = (selector, pattern = /([\\d,]+)/) => text(selector).match(pattern)?.[1].replaceAll(",", "");
let unsaidMs = 0, last = 0;
const timer = setInterval(() => {
  const [now, paint] = [performance.now(), performance.getEntriesByName("first-contentful-paint")[0]];
  const isSilent = document.readyState === "complete" && (!paint || text("#connection") === "Live");
  if (last && isSilent) unsaidMs += now - last;
  last = isSilent && now;
  if (!(paint && (COMPLETE))) return;
  clearInterval(timer);
  window.timing = [now / 1000, unsaidMs / 1000];
}, 5);
"""


def missing():
    page = files("tycoon_broker").joinpath("page/index.html").read_text()
    return sorted(set(re.findall(r'<section id="(\w+)"', page)) - VIEWS.keys())


def cases(scene):
    link = browser.link(scene.cluster, scene.account)

    def once(tabs, place, complete):
        with contextlib.closing(tabs.new_page()) as page:
            page.add_init_script(_WATCH.replace("COMPLETE", complete.format_map(scene)))
            page.goto(link + place.format_map(scene), wait_until="commit")
            return Timing(*page.wait_for_function("() => window.timing", polling=100).json_value())

    with browser.chromium() as chromium:
        tabs = chromium.new_context(viewport={"width": 1440, "height": 900})
        yield from ((f"dashboard: {name}", partial(once, tabs, *view)) for name, view in VIEWS.items())
