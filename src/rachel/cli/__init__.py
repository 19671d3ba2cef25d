"""The `rachel` command."""

import atexit
import gc
import io
import os
import signal
import sys

from rachel.errors import RachelError


def main() -> None:
    # Imports and compilation create millions of long-lived objects. Garbage collection passes over them, during the
    # run and at exit, would take a fifth of a small job's time.
    gc.set_threshold(200_000, 20, 20)
    if not any(":" in argument for argument in sys.argv):  # user code, as in game.py:Name, may leave files open
        atexit.register(gc.freeze)
    from rachel.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack ± or a user's label
        sys.stdout.reconfigure(errors="replace")
    # SIGTERM raises KeyboardInterrupt, so that `finally` blocks remove temporary files and stop worker processes.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="rachel")
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (RachelError, OSError, MemoryError) as error:
        from rachel.cli.output import print_warning

        print_warning(f"Error: {str(error) or 'There is not enough memory.'}", "red")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
