"""Random play of games in ordinary Python: compiled, uncompiled, packed by hand, and in OpenSpiel's C++."""

import random
import tempfile
import time
from pathlib import Path

import numpy as np
import pyspiel

import rachel
from benchmarks.harness import RACHEL_COMMAND, ROOT, measure_command, measure_seconds, print_row
from rachel.rl.envs.factory import resolve_env
from rachel.rl.envs.policies import RandomPolicy

GAMES_DIRECTORY = ROOT.parent / "shared" / "games"
GAMES = {
    "Crazy Eights": ("crazy_eights.py:CrazyEights", "crazy_eights(players=4)"),
    "Kalah": ("kalah.py:Kalah", "mancala"),
    "Leduc poker": ("leduc.py:Leduc", "leduc_poker"),
}


class PackedKalah(rachel.Game):
    """The state is one array: 14 pits, and the acting player."""

    players, actions = 2, 6

    def start(self, chance):
        state = np.full(15, 4)
        state[6] = state[13] = state[14] = 0
        return state

    def turn(self, state):
        return state[14]

    def legal(self, state, action):
        return state[7 * state[14] + action] > 0

    def observe(self, state):
        observation = np.empty(14, np.float32)
        for index in range(7):
            observation[index], observation[index + 7] = state[7 * state[14] + index], state[7 - 7 * state[14] + index]
        return observation

    def move(self, state, action, chance):
        offset = 7 * state[14]
        index = offset + action
        seeds, state[index] = state[index], 0
        while seeds:
            index = (index + 1) % 14
            if index != 13 - offset:
                state[index] += 1
                seeds -= 1
        if offset <= index < offset + 6 and state[index] == 1 and state[12 - index]:
            state[offset + 6] += 1 + state[12 - index]
            state[index] = state[12 - index] = 0
        if index != offset + 6:
            state[14] = 1 - state[14]
        first, second = state[:6].sum(), state[7:13].sum()
        result = 0 if first and second else min(max(int(first + state[6] - second - state[13]), -1), 1)
        return state, (result, -result), not (first and second)


def measure_step(env, options=None):
    """Return the seconds per step of random play, with observations and masks."""
    env_factory = resolve_env(env, options)
    batch = env_factory.create_batch(256, 0)
    select_actions = RandomPolicy().bind(batch, batch.buffers, 0)
    batch.restart()
    calls = 200 if env_factory.compiled else 10
    return measure_seconds(lambda: (select_actions(), batch.advance()), 3, calls) / len(batch)


def measure_openspiel_step(name, step_count=30_000):
    game, generator = pyspiel.load_game(name), random.Random(0)
    state, start_time, steps = game.new_initial_state(), time.perf_counter(), 0
    while steps < step_count:
        if not state.is_chance_node():
            state.observation_tensor()
            steps += 1
        state.apply_action(generator.choice(state.legal_actions()))
        state = game.new_initial_state() if state.is_terminal() else state
    return (time.perf_counter() - start_time) / step_count


def measure_edit_loop():
    """Return the seconds to check an edited Crazy Eights and to start training it, with the kernels cached."""
    source = (GAMES_DIRECTORY / "crazy_eights.py").read_text()
    with tempfile.TemporaryDirectory() as directory:
        path, seconds = Path(directory) / "game.py", []
        for reward in random.random(), random.random():  # the first run fills the kernel cache
            path.write_text(source.replace("rewards[state.player] = 1", f"rewards[state.player] = 1 + {reward} // 1"))
            commands = ["check"], ["train", "--steps", 1, "--episodes", 1, "--agent", "neural-q"]
            seconds = [measure_command([*RACHEL_COMMAND, *words, f"{path}:CrazyEights"])[0] for words in commands]
    return seconds


if __name__ == "__main__":
    for title, (reference, openspiel_name) in GAMES.items():
        env = f"{GAMES_DIRECTORY}/{reference}"
        peers = {
            "uncompiled": measure_step(env, {"compiled": False}),
            "OpenSpiel": measure_openspiel_step(openspiel_name),
        }
        peers |= {"packed by hand": measure_step(PackedKalah)} if title == "Kalah" else {}
        print_row(f"A random step of {title}", measure_step(env), peers)
    check_seconds, train_seconds = measure_edit_loop()
    print_row(
        "`check` and `train` of an edited Crazy Eights",
        check_seconds + train_seconds,
        note=f"`check` alone {check_seconds:.1f} s",
    )
