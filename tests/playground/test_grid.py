import base64

import numpy as np
import pytest

import rachel
from rachel.games import GridWorld


def get_q_values(frame):
    return np.frombuffer(base64.b64decode(frame["values"]), "<f4")


@pytest.mark.parametrize("speed", ["10000", "max"])
def test_values_match_library_at_any_speed(open_session, speed):
    grid = open_session("grid", speed=speed, epsilon=0.3)
    for _ in range(20):
        grid.execute("step")
    frame = grid.run_until(lambda frame: frame["steps"] > 600)
    agent = rachel.QLearning(gamma=1, learning_rate=1, epsilon=0.3, curiosity=1, envs=1, seed=0)
    agent.learn(GridWorld(), frame["steps"], keep_best=False)
    np.testing.assert_array_equal(get_q_values(frame), agent.q_values(np.arange(54)).ravel().astype(np.float32))


@pytest.mark.parametrize("agent", ["q-learning", "dyna-q", "neural-q"])
def test_each_agent_solves_default_grid(open_session, agent):
    grid = open_session("grid")
    grid.set(agent=agent)
    while remaining_steps := 30_000 - grid.view.run.agent.steps:
        grid.view.run.train(remaining_steps)
    frame = grid.frame
    assert frame["greedyText"] == f"{GridWorld().compute_goal_distance()} steps to the goal"
    assert frame["curve"][0][0] < 200  # the end of the first game
    assert len(frame["curve"]) < 600


@pytest.mark.parametrize("agent", ["q-learning", "dyna-q", "neural-q"])
def test_live_settings_keep_values(open_session, agent):
    grid = open_session("grid", agent=agent, speed="max")
    before = grid.run_until(lambda frame: frame["steps"] > 500)
    grid.set(epsilon=0.25, learning_rate=0.5, expected=True, carry_back=True, goal_reward=300, planning_steps=5)
    after = grid.set(gamma=0.8) if agent != "dyna-q" else grid.frame
    assert (after["values"], after["steps"], after["games"]) == (before["values"], before["steps"], before["games"])
    assert grid.run_until(lambda frame: frame["steps"] > after["steps"])["values"] != before["values"]


def test_live_settings_affect_next_update(open_session):
    grid = open_session("grid", curiosity=10)
    grid.execute("step")
    grid.set(learning_rate=0.25, gamma=0.5)
    update = grid.execute("step")["update"]
    expected = 0.75 * update["oldValue"] + 0.25 * (update["reward"] + 0.5 * update["nextValue"])
    assert update["newValue"] == pytest.approx(expected)


@pytest.mark.parametrize("change", [{"curiosity": 5}, {"agent": "dyna-q"}, {"width": 12}, {"trap_chance": 0.3}])
def test_discarding_setting_can_be_undone_and_redone(open_session, change):
    grid = open_session("grid")
    grid.execute("place", tile=10, tile_type="trap")
    before = grid.execute("step")
    changed = grid.set(**change)
    assert changed["steps"] == 0
    assert grid.execute("undo") == before | {"redo": changed["undo"]}
    assert grid.execute("redo") == changed


def test_size_and_seed_keep_drawn_map(open_session):
    grid = open_session("grid", map="S.X/.G.")
    grid.execute("step")
    assert grid.set(seed=9)["steps"] == 1
    for width in 4, 5:
        frame = grid.set(width=width)
    assert frame["settings"]["map"] == "S.X../.G..."
    assert "cut the goal off" in grid.session.execute("set", {"settings": {"height": 1}})
    assert grid.frame == frame
    assert grid.execute("undo")["steps"] == 1  # both widths were one change


def test_path_through_non_terminal_goal_is_described(open_session):
    grid = open_session("grid", goal_reward=90, speed="max")
    assert "to the goal, and on from there" in grid.run_until(lambda frame: frame["steps"] > 20_000)["greedyText"]


@pytest.mark.parametrize("agent", ["dyna-q", "neural-q"])
def test_agent_recovers_or_offers_remedy_after_wall_opens(open_session, agent):
    grid = open_session("grid", map="X..X/S.XG/..XX", agent=agent, speed="max")
    grid.run_until(lambda frame: frame["steps"] > 5000)
    grid.execute("place", tile=6, tile_type="trap")
    frame = grid.run_until(lambda frame: frame["stall"] or "goal" in frame["greedyText"])
    if frame["stall"]:
        grid.execute("reset", settings=frame["stall"]["settings"])
    assert grid.run_until(lambda frame: "goal" in frame["greedyText"])["stall"] is None
