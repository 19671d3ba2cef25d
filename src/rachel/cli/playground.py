"""`rachel playground`"""

import sys
from typing import Annotated

from typer import Option

from rachel.cli.rl.commands import Set
from rachel.cli.settings import parse_settings
from rachel.errors import RachelError


def serve_playground(
    env: Annotated[
        str | None, Option("--env", metavar="FILE.py:Name", help="Add your own game to the Games tab.")
    ] = None,
    settings: Set = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8765,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
) -> None:
    """Watch learning happen and play games, in a browser."""
    import threading
    import webbrowser

    from rachel.cli.output import print_line
    from rachel.playground.server import listen, serve

    options, user_game = parse_settings(settings, "--set"), None
    if env is not None:
        from rachel.cli.rl.loading import create_env
        from rachel.playground.user_game import UserGame

        user_game = UserGame(lambda: create_env(env, options))
    elif options:
        raise RachelError("--set gives an option of the game that --env names, so it needs --env.")
    listener = listen(port)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/{'#games' if user_game else ''}"
    print_line(f"The playground is at {url} (Ctrl-C stops it).")
    if browser and sys.stdout.isatty():  # the socket already listens, so the browser's connection is queued
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    serve(listener, user_game)
