import signal
import subprocess
import sys

import pytest

import rachel


@pytest.fixture(autouse=True)
def command_handlers():
    """Both signals raise KeyboardInterrupt, as in the command."""
    previous = [signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)]
    yield
    signal.signal(signal.SIGINT, previous[0])
    signal.signal(signal.SIGTERM, previous[1])


def train_with_signals(numbers, checkpoint):
    def send_signals(progress):
        while numbers and progress.steps > 1000:
            signal.raise_signal(numbers.pop(0))

    return rachel.QLearning(seed=0).learn("gridworld", 5000, checkpoint=checkpoint, callback=send_signals)


@pytest.mark.parametrize("numbers", [[signal.SIGINT], [signal.SIGTERM], [signal.SIGTERM, signal.SIGTERM]])
def test_signal_writes_checkpoint_and_raises(numbers, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_with_signals(list(numbers), tmp_path / "run")
    assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
    agent = rachel.load(tmp_path / "run")
    assert 1000 < agent.steps < 5000
    assert (agent.resume("gridworld").table.values == train_with_signals([], None).table.values).all()


def test_default_sigterm_ends_process_after_checkpoint(tmp_path):
    program = """
import contextlib, signal, rachel
with contextlib.suppress(KeyboardInterrupt):
    rachel.QLearning().learn("gridworld", 5000, checkpoint="run", callback=lambda _: signal.raise_signal(15))
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -signal.SIGTERM
    assert rachel.load(tmp_path / "run").unfinished


def test_second_sigint_raises_immediately(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_with_signals([signal.SIGINT, signal.SIGINT], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_application_sigterm_handler_is_kept():
    received = []
    signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    assert train_with_signals([signal.SIGTERM], None).steps == 5000
    assert received == [signal.SIGTERM]
