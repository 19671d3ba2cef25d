"""Each tab in Chromium, by the steps of docs/playground.md."""

import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import rachel

pytestmark = pytest.mark.slow

FIVE_DIGITS = re.compile(r"\d\d,\d{3}")


def test_grid_step_shows_update_formula(driver):
    driver.open("")
    driver.type_value("Learning rate", ".5")
    driver.type_value("Curiosity", "010")
    driver.click_button("Step")
    assert "9.5 = (1 − 0.5) · 10 + 0.5 · (−1 + 1 · 10)" in driver.get_text("#formula")
    assert (driver.get_number("#steps"), driver.get_number("#score")) == (1, -1)


def test_grid_formula_holds_with_carry_back(driver):
    driver.open("#grid?carry_back=true&learning_rate=0.5")
    driver.page.evaluate("for (let i = 0; i < 21; i++) document.querySelector('[data-command=step]').click()")
    driver.wait_until_idle()
    numbers = re.findall(r"-?[\d.]+", driver.get_text("#formula .numbers").replace("−", "-"))
    result, _, rate, old_value, _, reward, gamma, next_value = map(float, numbers)
    assert result == pytest.approx((1 - rate) * old_value + rate * (reward + gamma * next_value), abs=1e-4)
    assert "carrying back took it on to" in driver.get_text("#formula")


def test_curiosity_lesson_at_maximum_speed(driver):
    driver.open("#grid?seed=50&optimal=true")
    assert "9 steps" in driver.get_text("#optimal-path")
    driver.select_option("Speed", "Flat out")
    driver.click_button("Start")
    driver.expect_text("#steps", FIVE_DIGITS)
    driver.click_button("Pause")
    assert "11 steps" in driver.get_text("#greedy-path")
    driver.get_control("Curiosity").fill("200")
    driver.press_keys("Space")  # commits the typed value, and starts
    driver.expect_text("#greedy-path", ": 9 steps")
    assert "curiosity=200" in driver.page.url


def test_walled_goal_offers_remedy(driver):
    driver.open("#grid?map=X.../S.XG/..XX&speed=max")
    driver.page.focus("#world")
    driver.press_keys("ArrowRight", "ArrowRight", "ArrowRight", "Enter")
    assert "No path reaches the goal" in driver.get_text("#warnings")
    driver.press_keys("Space")
    driver.expect_text("#steps", FIVE_DIGITS)
    driver.press_keys("Enter")
    driver.expect_text("#stall", "The agent is stuck")
    driver.click("#remedy")
    driver.expect_text("#greedy-path", "5 steps to the goal")
    assert driver.page.is_hidden("#stall")


def test_work_survives_navigation_and_reload(driver):
    page = driver.page
    driver.open("#grid?map=S.G")
    driver.click_button("Step")
    driver.switch_view("curves")
    driver.click_canvas("#plane", 0.3, 0.2)
    loss = driver.get_number("#training")
    driver.switch_view("grid")
    driver.click_canvas("#world", 0.5, 0.5)
    driver.type_value("Epsilon", "0.2")
    driver.switch_view("grid")  # the current tab
    driver.navigate(page.go_back, "curves")
    assert driver.get_number("#training") == loss
    driver.navigate(page.go_back, "grid")  # this history entry has older settings
    driver.navigate(page.reload, "grid")
    assert driver.get_number("#steps") == 1
    assert page.url.endswith("#grid?width=3&height=1&seed=0&epsilon=0.2&map=SXG")

    page.evaluate("location.hash = '#grid?seed=7'")
    driver.expect_text("#undo", "Undo opening a link")
    assert driver.get_number("#steps") == 0
    driver.click("#undo")
    assert (driver.get_number("#steps"), "map=SXG" in page.url) == (1, True)


def test_space_after_reset_click_starts(driver):
    driver.open("#grid?speed=1")
    driver.click_button("Step")
    driver.click_button("Reset")
    driver.press_keys("Control+z")
    assert driver.get_number("#steps") == 1
    driver.press_keys("Space")
    assert driver.get_text(".primary") == "Pause"


def test_menu_keyboard_navigation(driver):
    driver.open("#grid")
    driver.press_keys("ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight", "ArrowUp", "ArrowRight")
    assert "speed=10&width=11" in driver.page.url


def test_invalid_url_setting_keeps_other_settings(driver):
    driver.open("#grid?map=nonsense&width=9999&height=4")
    assert re.search("Row 1 of the map .* Width must be an integer from 2 to 60", driver.get_text("#message"))
    driver.type_value("Discount", "7")
    assert "Discount must be" in driver.get_text("#message")
    assert driver.get_control("Discount").input_value() == "1"
    assert driver.page.url.endswith("#grid?height=4&seed=0")


@pytest.mark.parametrize(("view", "canvas"), [("grid", "#world"), ("curves", "#plane")])
def test_scroll_and_right_click_do_not_edit(driver, view, canvas):
    page = driver.page
    page.set_viewport_size({"width": 390, "height": 700})
    driver.open(f"#{view}")
    driver.click_canvas(canvas, 0.5, 0.5, button="right")
    box = page.locator(canvas).bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    devtools = page.context.new_cdp_session(page)
    for event_type, distance in ("touchStart", 0), ("touchMove", 40), ("touchMove", 80), ("touchEnd", 80):
        devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y - distance}]})
    page.wait_for_function("() => scrollY > 0")
    assert page.get_attribute("#stage", "data-sent") == "1"
    page.tap(canvas)
    driver.expect_text("#undo", re.compile("Undo (editing the map|adding a point)"))


def test_cards_train_play_by_keyboard_and_download(driver):
    page = driver.page
    driver.open("#games")
    assert "dealt with matching suits takes a turn" in driver.get_text("#scene")
    driver.click_button("Train")
    driver.expect_text("#summary", re.compile(r"It wins in 7\.[23]\d* ± [\d.]+ turns. The optimum is 7.312"))
    steps = driver.get_number("#steps")
    while "Over" not in driver.get_text("#status"):
        suits = re.findall("[♣♦♥♠]", driver.get_text("#scene"))
        counts = np.array([suits.count(suit) for suit in suits])
        is_best = page.locator(".hand button").evaluate_all("cards => cards.map(card => card.matches('.best'))")
        assert is_best == (counts == counts.min()).tolist()
        page.focus(".hand .best")
        driver.press_keys("Space")
        assert page.evaluate("document.activeElement.matches('.hand button')")
    driver.press_keys("Space", "ArrowRight", "ArrowRight")
    page.evaluate("document.activeElement.blur()")
    driver.press_keys("Space")
    driver.switch_view("grid")
    driver.switch_view("games")
    assert (driver.get_text(".primary"), driver.get_number("#steps")) == ("Train again", steps)
    with page.expect_download() as download:
        page.click("#download")
    assert (download.value.suggested_filename, rachel.load(download.value.path()).steps) == ("cards.rachel", steps)


def test_tic_tac_toe_loss_shows_winning_line(driver):
    page = driver.page
    driver.open("#games?game=tictactoe&seat=1")
    driver.click_button("Train")
    driver.expect_text("#summary", "Against a random player it wins")
    while "Your move" in driver.get_text("#status"):
        assert page.locator(".changed").all_inner_texts() == ["X"]
        moves = page.locator(".board [aria-disabled=false]")
        moves.nth(np.argmin([float(text.split()[-1].replace("−", "-")) for text in moves.all_inner_texts()])).click()
        driver.wait_until_idle()
    assert driver.get_text("#status") == "Seat 1 wins: you lost"
    assert page.locator(".highlight").all_inner_texts() == ["X"] * 3


def test_agent_upload(driver, cards_agent, tmp_path):
    cards_agent.save(tmp_path / "agent")
    (tmp_path / "large").write_bytes(b"x" * 20_000_001)
    driver.open("#games?game=tictactoe")
    driver.upload(b"not a model")
    driver.expect_text("#message", "not a model file")
    driver.page.set_input_files("#file", tmp_path / "large")
    driver.expect_text("#message", "larger than the limit")
    driver.page.set_input_files("#file", tmp_path / "agent")
    driver.expect_text("#summary", "The optimum is 7.312")
    driver.type_value("Seed", "3")
    assert (driver.page.locator(".hand button").count(), driver.get_number("#steps")) == (4, cards_agent.steps)


def test_degree_and_regularization_change_fit(driver):
    driver.open("#curves?points=rents&degree=1")
    squared_error = np.polyfit([40, 65, 80, 81, 100, 120], [500, 620, 855, 910, 1100, 1250], 1, full=True)[1][0]
    assert driver.get_number("#training") == pytest.approx(squared_error / 6, abs=1)
    driver.type_value("Degree", "5")
    assert driver.get_number("#training") < 1e-6
    driver.select_option("Regularisation", "1")
    assert driver.get_number("#training") > 500


def test_network_learns_xor_and_high_rate_kills_units(driver):
    driver.open("#curves?points=xor&model=network")
    driver.click_button("Train")
    driver.expect_text("#validation", re.compile(r"^0\.00"))
    driver.select_option("Learning rate", "1")
    driver.expect_text("#dead", re.compile(r"Dead units: ([6-9]|\d\d) of 32"))
    assert driver.page.locator("#units .dead").count() > 5


def test_principal_axes_are_drawn_perpendicular(driver):
    driver.open("#curves?points=blobs")
    assert "starting centres" in driver.get_text("#caption")
    driver.page.evaluate("""() => {
      const prototype = CanvasRenderingContext2D.prototype, lineTo = prototype.lineTo;
      window.axisEnds = [];
      prototype.lineTo = function (x, y) {
        if (this.strokeStyle === "#7a2f62") axisEnds.push([x, y]);
        lineTo.call(this, x, y);
      };
    }""")
    driver.select_option("Points", "Sine")
    driver.click("[name=axes]")
    first, second = np.diff(np.reshape(driver.page.evaluate("axisEnds.slice(-4)"), (2, 2, 2)), axis=1)[:, 0]
    assert first @ second / np.linalg.norm(first) / np.linalg.norm(second) == pytest.approx(0, abs=1e-6)


def test_csv_columns_and_class_legend(driver):
    driver.open("#curves?degree=1")
    rows = "".join(f"{n},5;{n * n % 7};{2 * n};{['oak', '<b>elm'][n % 2]}\n" for n in range(20))
    driver.upload(f"<img src=x>;noise;double;tree\n{rows}".encode())
    driver.expect_text("#column-x", "<img src=x>")
    assert driver.get_number("#training") > 1
    driver.page.select_option("#column-y", "double")
    driver.wait_until_idle()
    assert driver.get_number("#training") < 1e-9
    driver.page.select_option("#column-label", "tree")
    driver.wait_until_idle()
    assert driver.page.locator("#classes label").all_inner_texts() == ["<b>elm", "oak"]


def test_tick_labels_are_distinct(driver):
    driver.open("#grid")
    ticks = [[1_000_000, 1_000_100, 1_000_200], [1990, 2000], [0, 500_000, 1_000_000], [-0.5, 0]]
    actual = driver.page.evaluate("async ticks => ticks.map((await import('./chart.js')).formatTicks)", ticks)
    assert actual == [["1,000,000", "1,000,100", "1,000,200"], ["1990", "2000"], ["0", "500K", "1M"], ["−0.5", "0"]]


@pytest.mark.parametrize(
    ("fragment", "picture"), [("#grid", "#world"), ("#games?game=connect4", ".board"), ("#curves", "#plane")]
)
def test_layout_at_each_window_size(driver, fragment, picture):
    page = driver.page
    driver.open(fragment)
    assert page.evaluate("document.documentElement.scrollHeight") == 720
    assert page.locator("input, select").evaluate_all("controls => controls.every(control => control.labels.length)")
    for width, height in (1280, 720), (1024, 560), (915, 412), (360, 740):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        box = page.locator(picture).bounding_box()
        assert box["height"] > 220
        bottoms = "buttons => buttons.map(button => button.getBoundingClientRect().bottom)"
        assert max(page.locator(".toolbar button").evaluate_all(bottoms)) <= box["y"]


def test_cold_server_opens_two_views_and_stops_on_sigint(browser, create_driver, server_process):
    process, port = server_process
    drivers = {view: create_driver(browser.new_page(), port) for view in ("grid", "curves")}
    for view, driver in drivers.items():
        driver.page.goto(f"{driver.url}#{view}")
    for driver in drivers.values():
        driver.wait_until_idle()
    grid, curves = drivers.values()
    assert 0 < curves.get_number("#training") < 0.1
    grid.click_button("Start")
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT
    curves.expect_text("#message", "connection to Rachel is lost")
    curves.upload(b"x,y\n1,2\n")
    assert "connection to Rachel is lost" in curves.get_text("#message")


@pytest.fixture
def server_process():
    command = [sys.executable, "-m", "rachel", "playground", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        yield process, re.search(r":(\d+)/", process.stdout.readline())[1]
        process.kill()
