"""The page in real Chromium, inside frames of a phone's and a desktop's width."""

import json
import re
import shutil
import subprocess
from html import escape, unescape

import pytest

from kvfence.report import html
from tests.report.pages import HOSTILE, filled_with

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")

FLAGS = (
    "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run"
    " --disable-background-networking --disable-component-update --disable-sync"
)
# The report allows no script, so the page around it measures it.
MEASURE = """
onload = () => {
  const seen = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const all = selector => [...page.querySelectorAll(selector)];
    const foreign = all("script, img").length;
    const script = page.createElement("script");
    script.textContent = "document.title = 'ran'";
    page.body.append(script);
    return {
      foreign,
      title: page.title,
      text: page.body.innerText,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      banner: getComputedStyle(all("header")[0]).backgroundColor,
      columns: new Set(all("figure").map(figure => figure.offsetLeft)).size,
      pictures: all("svg[role=img][aria-label]").filter(svg => svg.getBBox().width > 200).length,
    };
  });
  document.body.innerHTML = "<pre></pre>";
  document.body.firstChild.textContent = JSON.stringify(seen);
};
"""


def chromium(folder, page, action):
    path = folder / "page.html"
    path.write_text(page)
    profile = f"--user-data-dir={folder / 'profile'}"
    command = [CHROMIUM, *FLAGS.split(), profile, action, path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    report = escape(html.page(filled_with(HOSTILE + "W" * 300)))
    frames = "".join(f'<iframe width="{n}" srcdoc="{report}"></iframe>' for n in (375, 1200))
    page = f"<!doctype html><meta charset=utf-8><script>{MEASURE}</script>{frames}"
    dom = chromium(tmp_path_factory.mktemp("browser"), page, "--dump-dom")
    return json.loads(unescape(re.findall("<pre>(.*?)</pre>", dom)[-1]))


def test_it_fits_a_phone_and_a_desktop(views):
    assert [view["overflow"] for view in views] == [0, 0]
    assert [view["columns"] for view in views] == [1, 2]
    assert [view["pictures"] for view in views] == [4, 4]


def test_the_policy_admits_the_style_and_no_script(views):
    assert views[0]["banner"] == "rgb(253, 236, 234)"
    assert views[0]["title"] == "kvfence report: 1 test failed, in 1 of 2 runs"


def test_hostile_text_is_shown_and_not_obeyed(views):
    assert views[0]["foreign"] == 0
    assert "<img src=x onerror=alert(1)>" in views[0]["text"]


def test_a_short_report_prints_on_a_few_pages(tmp_path):
    pdf = tmp_path / "report.pdf"
    chromium(tmp_path, html.page(filled_with("harmless")), f"--print-to-pdf={pdf}")
    assert 1 <= len(re.findall(rb"/Type /Page\b", pdf.read_bytes())) <= 4
