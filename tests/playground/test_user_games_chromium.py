"""A user's game with hidden cards, in Chromium."""

import json
import re

import pytest

pytestmark = pytest.mark.slow

GAME = """import rachel
from rachel.games.scene import Cell, Hand

CARDS = ["<b>ant", "bee", "cod", "doe", "elk"]

class Tricks(rachel.Game):
    actions, players, compiled = 2, 2, False

    def start(self, chance):
        deck = chance.sample(CARDS, 4)
        return [deck[:2], deck[2:]], []

    def turn(self, state):
        return len(state[1]) % 2

    def legal(self, state, slot):
        return slot not in state[1][self.turn(state) :: 2]

    def observe(self, state):
        return state[0][self.turn(state)], state[1][self.turn(state) :: 2]

    def move(self, state, slot, chance):
        hands, slots = state
        slots.append(slot)
        payoff = 0 if len(slots) < 4 else 1 if hands[0][slots[0]] > hands[1][slots[1]] else -1
        return state, [payoff, -payoff], len(slots) == 4

    def name_action(self, state, slot):
        return f"play {state[0][self.turn(state)][slot]}"

    def show(self, state):
        return str(state)
"""
SCENE = """
    def get_scene(self, state, player):
        return [Hand([None, None]), Hand([Cell(card, slot) for slot, card in enumerate(state[0][player])])]
"""


def find_cards(text):
    return set(re.findall(r"\b(?:ant|bee|cod|doe|elk)\b", text))


def play_to_end(driver, messages, selector):
    """Assert that the messages since the deal hold the user's two cards, and the other two only at the end."""
    messages.clear()
    driver.click_button("New game")
    own_cards = find_cards(driver.get_text("#scene"))
    assert len(own_cards) == 2
    for _ in range(2):
        assert find_cards("".join(messages)) == own_cards
        driver.click(f"{selector} [aria-disabled=false]")
    assert re.fullmatch("You won|Seat 1 wins: you lost", driver.get_text("#status"))
    assert len(find_cards(messages[-1])) == len(find_cards(driver.get_text("#log"))) == 4


def test_hidden_card_game_is_played_edited_and_reloaded(browser, create_driver, serve_game, tmp_path):
    path, page, messages = tmp_path / "tricks.py", browser.new_page(), []
    path.write_text(GAME)
    page.on("websocket", lambda socket: socket.on("framereceived", lambda message: messages.append(message)))
    driver = create_driver(page, serve_game(f"{path}:Tricks"))
    driver.open("#games")
    assert driver.get_control("You play").locator("option").all_inner_texts() == ["Seat 1", "Seat 2"]
    driver.select_option("You play", "Seat 2")
    driver.click_button("Train")
    driver.expect_text("#summary", "A best response gains")
    play_to_end(driver, messages, ".actions")
    assert json.loads(messages[0])["hints"]

    path.write_text(GAME + SCENE.replace("state[0]", "state[2]"))
    driver.click_button("Reload the rules")
    assert re.search(r"IndexError.*tricks.py, line 35: return \[Hand", driver.get_text("#error"), re.S)
    path.write_text(GAME.replace('"bee", "cod", "doe", "elk"', '"<b>bee", "<b>cod", "<b>doe", "<b>elk"') + SCENE)
    driver.click_button("Reload the rules")
    assert page.is_hidden("#error")
    play_to_end(driver, messages, ".hand")
    assert (page.locator("#stage b").count(), driver.get_text("#log").count("<b>"), driver.errors) == (0, 4, [])
    page.close()
