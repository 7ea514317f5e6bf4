"""The page in a real browser. Needs Debian's chromium."""

import json
import re
import subprocess

from devwatch.incidents import report
from tests.incidents.test_report import hostile_run

# The page allows no script, so a second page frames it and measures what was laid out.
INSPECTOR = """
<iframe src="report.html" width="1000" height="800"></iframe><pre></pre>
<script>
onload = () => {
  const page = frames[0].document, box = node => node.getBoundingClientRect();
  const all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    title_is_ours: page.title.startsWith("devwatch: "),
    foreign_elements: all("script, img").length,
    requests: frames[0].performance.getEntriesByType("resource").length,
    verdict_is_first: box(page.querySelector("h1")).bottom < box(page.querySelector("svg")).top,
    overflows: page.documentElement.scrollWidth > 1000,
    drawn_areas: all(".area.job").filter(area => area.points && box(area).height > 100).length,
    labels_outside: all("svg text").filter(text => box(text).left < box(text.ownerSVGElement).left).length,
  });
};
</script>
"""


def test_the_page_draws_offline_and_runs_nothing(tmp_path):
    (tmp_path / "report.html").write_text(report.as_page(hostile_run().record()))
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    flags = [
        "--headless",
        "--no-sandbox",
        "--allow-file-access-from-files",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        tmp_path / "inspector.html",
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert json.loads(re.search(r"<pre>(.*?)</pre>", dom)[1]) == {
        "title_is_ours": True,
        "foreign_elements": 0,
        "requests": 0,
        "verdict_is_first": True,
        "overflows": False,
        "drawn_areas": 2,
        "labels_outside": 0,
    }
