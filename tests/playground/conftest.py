import threading
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn
from playwright.sync_api import expect

from rachel.playground.server import create_config, listen
from rachel.playground.session import Session
from rachel.playground.user_game import UserGame
from rachel.rl.envs.factory import resolve_env

TIMEOUT_MILLISECONDS = 180_000  # includes compilation on a busy machine
DESKTOP = {"width": 1280, "height": 720}
expect.set_options(timeout=TIMEOUT_MILLISECONDS)


@contextmanager
def run_server(user_game=None):
    listener = listen(0)
    server = uvicorn.Server(create_config(listener, user_game))
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    yield listener.getsockname()[1]
    server.should_exit = True
    thread.join(10)


@pytest.fixture(scope="package")
def port():
    with run_server() as port:
        yield port


@pytest.fixture
def serve_game():
    """Return a function that starts a server with `env` as the user's game, and returns its port."""
    with ExitStack() as stack:
        yield lambda env: stack.enter_context(run_server(UserGame(lambda: resolve_env(env))))


class PageDriver:
    """A user's actions on the page. Each waits for the server's response to be drawn."""

    def __init__(self, page, port):
        self.page, self.url, self.load_count = page, f"http://127.0.0.1:{port}/", 0
        self.errors = []
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.on("pageerror", lambda error: self.errors.append(error))

    def open(self, fragment):
        """Load the page in a new session."""
        if self.page.url.startswith("http"):
            self.page.evaluate("sessionStorage.clear()")
        self.load_count += 1
        self.page.goto(f"{self.url}?{self.load_count}{fragment}")
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_selector("#stage[data-ready][aria-busy=false]")

    def navigate(self, action, view):
        action()
        self.page.wait_for_selector(f"nav [href='#{view}'][aria-current]")
        self.wait_until_idle()

    def switch_view(self, view):
        self.navigate(lambda: self.page.click(f"nav [href='#{view}']"), view)

    def click(self, selector):
        self.page.click(selector)
        self.wait_until_idle()

    def click_button(self, name):
        self.click(f"button:text-is('{name}')")

    def click_canvas(self, selector, x_fraction, y_fraction, **options):
        box = self.page.locator(selector).bounding_box()
        self.page.mouse.click(box["x"] + x_fraction * box["width"], box["y"] + y_fraction * box["height"], **options)
        self.wait_until_idle()

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def get_control(self, label):
        return self.page.locator(f"#menu label:has(span:text-is('{label}')) > :last-child")

    def type_value(self, label, text):
        self.get_control(label).fill(text)
        self.press_keys("Enter")

    def select_option(self, label, option):
        self.get_control(label).select_option(label=option)
        self.wait_until_idle()

    def upload(self, content, name="data.csv"):
        self.page.set_input_files("#file", {"name": name, "mimeType": "text/plain", "buffer": content})

    def get_text(self, selector):
        return self.page.inner_text(selector)

    def get_number(self, selector):
        return float(self.get_text(selector).replace(",", "").replace("−", "-"))

    def expect_text(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)


@pytest.fixture(scope="session")
def create_driver():
    return PageDriver


@pytest.fixture(scope="module")
def shared_driver(browser, port):
    driver = PageDriver(browser.new_page(viewport=DESKTOP, has_touch=True), port)
    driver.page.on("request", lambda request: "//127.0.0.1:" in request.url or driver.errors.append(request.url))
    return driver


@pytest.fixture
def driver(shared_driver):
    shared_driver.errors.clear()
    shared_driver.page.set_viewport_size(DESKTOP)
    yield shared_driver
    shared_driver.page.evaluate("location.hash = '#grid?map=SG'")  # stops a running view
    assert shared_driver.errors == []


class SessionDriver:
    """A session without a server or a browser."""

    def __init__(self, view_name, user_game=None, **settings):
        self.session = Session(view_name, user_game)
        self.execute("open", settings={name: str(value) for name, value in settings.items()})

    @property
    def view(self):
        return self.session.view

    @property
    def frame(self):
        return self.session.render()

    def execute(self, command, **arguments):
        assert self.session.execute(command, arguments) == ""
        return self.frame

    def set(self, **settings):
        return self.execute("set", settings=settings)

    def run_until(self, predicate):
        """Start the view, and pause it at the first frame that satisfies `predicate`."""
        frame = self.execute("toggle")
        for _ in range(20_000):
            if predicate(frame):
                self.view.pause()
                return frame
            assert self.session.advance() == ""
            frame = self.frame
        raise AssertionError("The predicate was not satisfied in 20,000 frames.")


@pytest.fixture(scope="session")
def open_session():
    return SessionDriver
