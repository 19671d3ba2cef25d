"""A 50 × 50 grid at full speed in a real browser, beside the same learning without the page."""

import re
import shutil
import subprocess
import time
from statistics import median

from playwright.sync_api import sync_playwright

import rachel
from benchmarks.harness import RACHEL_COMMAND, format_duration, measure_seconds, print_row
from rachel.games import GridWorld

WORLD = {"width": 50, "height": 50, "to_lose": -10_000}
AGENT = {"gamma": 1, "learning_rate": 1, "epsilon": 0.1, "curiosity": 1}
# Latency from `click` to the paint after the server's response.
TIME_CLICKS = """() => {
  const stage = document.getElementById("stage");
  window.latencies = [];
  let pressed = null;
  addEventListener("click", (event) => (pressed = event.timeStamp), true);
  new MutationObserver(() => {
    if (pressed === null || stage.dataset.answered !== stage.dataset.sent) return;
    const since = pressed;
    pressed = null;
    setTimeout(() => latencies.push(performance.now() - since));
  }).observe(stage, { attributeFilter: ["data-answered"] });
}"""

if not (chromium := shutil.which("chromium")):
    raise SystemExit(print("| Not measured: no Chromium is on the PATH | | | |"))
library_time = (
    measure_seconds(
        lambda: rachel.QLearning(seed=0, envs=1, **AGENT).learn(GridWorld(**WORLD), 1_000_000, keep_best=False), 2
    )
    / 1_000_000
)
server = subprocess.Popen(
    [*RACHEL_COMMAND, "playground", "--port", "0", "--no-browser"], stdout=subprocess.PIPE, text=True
)
try:
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(
            viewport={"width": 1280, "height": 720}
        )
        query = "&".join(f"{name}={value}" for name, value in (WORLD | AGENT).items())
        page.goto(re.search(r"http\S+", server.stdout.readline())[0] + f"#grid?speed=max&{query}")
        page.get_by_role("button", name="Start").click(timeout=120_000)

        def read_counters() -> tuple[float, int, int]:
            return (
                time.perf_counter(),
                int(page.inner_text("#steps").replace(",", "")),
                int(page.get_attribute("#stage", "data-frames")),
            )

        time.sleep(1)
        before = read_counters()
        time.sleep(5)
        elapsed, steps, frames = (now - then for now, then in zip(read_counters(), before, strict=True))
        print_row(
            "A step on a 50 × 50 grid, while the page draws",
            elapsed / steps,
            {"the library alone": library_time},
            f"{frames / elapsed:.0f} frames a second",
        )
        page.evaluate(TIME_CLICKS)
        box = page.locator("#world").bounding_box()
        for click in range(20):
            page.mouse.click(box["x"] + box["width"] / 2 + 5 * click, box["y"] + box["height"] / 2)
            time.sleep(0.217)
        latencies = [latency / 1000 for latency in page.evaluate("latencies")]
        print_row(
            "From a click to its result on the page",
            median(latencies),
            note=f"the slowest of {len(latencies)}: {format_duration(max(latencies))}",
        )
finally:
    server.terminate()
