"""Where notices, and the answers to a reload, stand in Redis."""

from batchwell_service.broker.notices import Answer, Notice
from batchwell_service.broker.redis.commands import Commands
from batchwell_service.broker.redis.roster import Roster


class Board:
    def __init__(self, url: str) -> None:
        self._redis = Commands(url)
        self.notices = Roster(self._redis, "notices", Notice)
        self.answers = Roster(self._redis, "answers", Answer)

    def close(self) -> None:
        self._redis.close()
