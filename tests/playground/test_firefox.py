"""One pass through each tab in Firefox, through WebDriver BiDi. Playwright supports only its own build of Firefox."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest
from websockets.sync.client import connect

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 180
ARROW_DOWN, ARROW_RIGHT = "\ue015", "\ue014"


class Firefox:
    def __init__(self, socket):
        self.socket, self.errors = socket, []
        self.call("session.new", capabilities={})
        self.call("session.subscribe", events=["log.entryAdded"])
        self.context = self.call("browsingContext.create", type="tab")["context"]

    def call(self, method, **params):
        self.socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (message := json.loads(self.socket.recv(TIMEOUT_SECONDS)))["type"] == "event":
            if message["params"]["type"] == "javascript" and message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def evaluate(self, expression):
        target = {"context": self.context}
        return self.call("script.evaluate", expression=expression, target=target, awaitPromise=False)["result"]

    def wait_for_text(self, selector, text=""):
        """Wait until the page is idle, and the element at `selector` contains `text`."""
        expression = f"""document.querySelector("#stage[data-ready][aria-busy=false]")
            && document.querySelector("{selector}")?.innerText"""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (actual := self.evaluate(expression).get("value")) is None or text not in actual:
            assert time.monotonic() < deadline, f"{selector} has {actual!r}, expected {text!r}; errors: {self.errors}"
            time.sleep(0.05)

    def find_element(self, selector):
        self.wait_for_text(selector)
        return {"sharedId": self.evaluate(f'document.querySelector("{selector}")')["sharedId"]}

    def perform_actions(self, source_type, actions):
        source = {"type": source_type, "id": source_type, "actions": actions}
        self.call("input.performActions", context=self.context, actions=[source])

    def click(self, selector):
        origin = {"type": "element", "element": self.find_element(selector)}
        clicks = [{"type": action, "button": 0} for action in ("pointerDown", "pointerUp")]
        self.perform_actions("pointer", [{"type": "pointerMove", "x": 0, "y": 0, "origin": origin}, *clicks])

    def press_keys(self, keys):
        self.perform_actions("key", [{"type": action, "value": key} for key in keys for action in ("keyDown", "keyUp")])


@pytest.fixture
def firefox(tmp_path):
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Firefox is on the PATH")
    command = [path, "--headless", "--no-remote", "--profile", tmp_path, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"ws://127\.0\.0\.1:\d+", line)))
            with connect(f"{url}/session", proxy=None, open_timeout=TIMEOUT_SECONDS, max_size=None) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


def test_each_tab_in_firefox(firefox, port, cards_agent, tmp_path):
    url = f"http://127.0.0.1:{port}/#grid?map=S.G"
    firefox.call("browsingContext.setViewport", context=firefox.context, viewport={"width": 1280, "height": 720})
    firefox.call("browsingContext.navigate", context=firefox.context, url=url, wait="complete")
    firefox.click("[name=curiosity]")
    firefox.press_keys("0")
    firefox.click("[data-command=step]")
    firefox.wait_for_text("#formula", "9 = (1 − 1) · 10 + 1 · (−1 + 1 · 10)")
    firefox.click("#world")
    firefox.wait_for_text("#warnings", "No path reaches the goal")

    cards_agent.save(tmp_path / "agent")
    firefox.click("[href='#games']")
    element = firefox.find_element("#file")
    firefox.call("input.setFiles", context=firefox.context, element=element, files=[str(tmp_path / "agent")])
    firefox.wait_for_text("#summary", "The optimum is 7.312")
    firefox.click(".hand .best")
    firefox.wait_for_text("#log", "discard the")

    firefox.click("[href='#curves']")
    firefox.wait_for_text("#caption", "Click to add a point")
    firefox.press_keys(ARROW_DOWN + 4 * ARROW_RIGHT)  # Points: Blobs
    firefox.wait_for_text("#caption", "starting centres")
    firefox.click("[data-command=step]")
    firefox.click("[data-command=reset]")
    firefox.wait_for_text("#undo", "Undo Reset")
    firefox.press_keys(" ")
    firefox.wait_for_text(".primary", "Pause")

    firefox.click("[href='#grid']")
    firefox.wait_for_text("#warnings", "No path reaches the goal")
    firefox.call("browsingContext.reload", context=firefox.context, wait="complete")
    firefox.wait_for_text("#undo", "Undo editing the map")
    assert firefox.errors == []
