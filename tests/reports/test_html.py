import numpy as np
import pytest

from rachel.reports import plots
from rachel.reports.html import write_report
from rachel.reports.summary import Summary


def test_report_opens_from_file_url(browser, tmp_path):
    summary = Summary()
    summary.add_text("<script>alert(1)</script>", "i . i\ni . i", "W X W\nW X W")
    summary.add_table(["Setting", "Return"], [["x" * 200, 1.5]])
    matrix = plots.confusion_matrix(np.arange(26), np.arange(26), [f"class {index}" for index in range(26)])
    write_report(tmp_path / "report.html", "Title", summary, [plots.training_curves([2, 1]), matrix])

    page, problems = browser.new_page(), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert page.inner_text("p") == "<script>alert(1)</script>"
    narrow_letters, wide_letters = page.locator("pre").evaluate_all("""boards => boards.map(board => {
      const range = new Range();
      range.selectNodeContents(board);
      return range.getBoundingClientRect().width;
    })""")
    assert narrow_letters == pytest.approx(wide_letters)
    assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth > 0)") == [True, True]
    for width in 1440, 360:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("img").last.bounding_box()["width"] > 0.65 * 96 * matrix.get_figwidth()
    assert problems == []
