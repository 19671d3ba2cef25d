"""The game that `rachel playground --env` names."""

from collections.abc import Callable

from rachel.errors import RachelError
from rachel.playground.episode import LoadedGame
from rachel.rl.compiler.runner import wrap_rules_error
from rachel.rl.envs.factory import EnvFactory


class UserGame:
    """Only the command line supplies `create_env_factory`, so no message from a page can name a file to run."""

    def __init__(self, create_env_factory: Callable[[], EnvFactory]) -> None:
        self._create_env_factory = create_env_factory
        self.load()

    def load(self) -> LoadedGame:
        """Run the game's file again. If that raises, `latest` remains the last version that loaded."""
        try:
            self.latest = LoadedGame(self._create_env_factory())
        except RachelError:
            raise
        except Exception as error:
            raise wrap_rules_error("The game", error, "creating it") from error
        return self.latest
