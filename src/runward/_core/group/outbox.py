"""What the group machine and its attempt put out."""

from runward._core import events as e
from runward._core.attempts import AttemptLog
from runward._core.group import messages as m


class Outbox:
    """Collects instructions, and numbers the news for the controller."""

    def __init__(self, log: AttemptLog, sent: int) -> None:
        self.log, self.sent = log, sent
        self.now = 0.0
        self._instructions: list[m.GroupInstruction] = []

    def do(self, instruction: m.GroupInstruction) -> None:
        self._instructions.append(instruction)

    def tell(self, news: e.GroupNews) -> None:
        self.log.apply(news, self.now)
        self.send(news)

    def send(self, news: e.GroupNews) -> None:
        """For news that the log already has."""
        self.sent += 1
        self.do(e.FromGroup(self.sent, news))

    def take(self) -> list[m.GroupInstruction]:
        taken, self._instructions = self._instructions, []
        return taken
