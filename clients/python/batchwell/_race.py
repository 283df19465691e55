"""Says when a silent or stuck stream gets a rival. The first to bring a whole batch goes on.

The suspect is kept, so a false suspicion costs little more than a connection, and can come early.
"""

import collections
import statistics
from dataclasses import dataclass

from batchwell._gateways import Gateway
from batchwell._transport.base import Call

SUSPICION_SECONDS = 1.0  # a gateway with nothing to send says so every 0.4 s
_PROMPT_RIVALS = 4  # for one batch; more would keep each other from finishing on a slow link
_MOST_STUCK = 3  # streams; by then the fault is likely to be the whole service's
_RANKS_A_QUIET_SECOND = 50  # what a gateway will announce, once it is heard


@dataclass(eq=False)
class Attempt:
    """One thread's stream. That thread counts the signs, and a waiting trainer the silence."""

    gateway: Gateway
    call: Call | None = None
    is_listening: bool = True  # and not busy with a batch, or pausing
    has_delivered: bool = False  # since the stream was last opened again
    signs: int = 0  # frames, and calls begun
    frames: int = 0  # of this batch, with its step's
    heard_at: float = 0.0
    quiet: int = 0
    is_stuck: bool = False  # its gateway says that a fault keeps it from making the batch
    cpu_seconds: float = 0.0
    stuck_seconds: float = 0.0
    silence: float = 0.0
    longest_silence: float = 0.0  # in this batch
    _signs_seen: int = 0

    def abort(self) -> None:
        if call := self.call:
            call.abort()

    @property
    def is_merely_slow(self) -> bool:
        """Whether more of the batch has just come, after a suspicious silence."""
        has_spoken = self._signs_seen != self.signs
        return has_spoken and self.frames > 1 and self.silence >= SUSPICION_SECONDS

    def count(self, seconds: float) -> None:
        self.stuck_seconds = (self.stuck_seconds + seconds) * self.is_stuck
        is_silent = self.is_listening and self._signs_seen == self.signs
        self.silence, self._signs_seen = (self.silence + seconds) * is_silent, self.signs
        self.longest_silence = max(self.longest_silence, self.silence)


class Race:
    """Its owner holds a lock for whatever changes the attempts."""

    def __init__(self, ranks: int, gateways: int) -> None:
        self.attempts: list[Attempt] = []  # the oldest first
        self._crowd, self._quiet = ranks // gateways // _RANKS_A_QUIET_SECOND, 0
        self._most_stuck = min(gateways, _MOST_STUCK)
        self._rivals = 0  # for this batch
        self._unanswered = 1  # the streams opened since a gateway was last heard
        self._silences = collections.deque([0.0] * 3, maxlen=3)  # that ended in a batch
        self._slow_frame = 0.0  # what one of this batch has taken

    @property
    def suspicion(self) -> float:
        """It is longer where rivals would add to the cause: a crowd, a slow link, an overload."""
        crowded = SUSPICION_SECONDS + 2 * max(self._crowd, self._quiet)
        doublings = max(self._rivals - _PROMPT_RIVALS + 1, self._unanswered - 1, 0)
        slow = max(statistics.median(self._silences), self._slow_frame)
        return max(crowded, 2 * slow) * 2.0**doublings

    @property
    def is_contested(self) -> bool:
        return self._rivals > 0

    def is_newest(self, attempt: Attempt) -> bool:
        return self.attempts[-1:] == [attempt]

    def heard(self, quiet: int) -> None:
        self._quiet, self._unanswered = quiet, 0

    def tick(self, seconds: float, patience: float) -> bool:
        """Ends the calls that are given up, and says whether a rival is due."""
        if slow := next((it for it in self.attempts if it.is_merely_slow), None):
            self._slow_frame = slow.silence  # and those behind it only take its share of the link
            self.end([it for it in self.attempts if it is not slow and it.frames <= slow.frames])
        for attempt in self.attempts:
            attempt.count(seconds)
            if attempt.silence > patience + attempt.quiet:
                attempt.abort()
                attempt.silence = 0.0
        fruitless = min((max(it.silence, it.stuck_seconds) for it in self.attempts), default=0)
        stuck = sum(it.is_stuck and it.silence < SUSPICION_SECONDS for it in self.attempts)
        is_due = fruitless >= self.suspicion and stuck < self._most_stuck
        self._rivals, self._unanswered = self._rivals + is_due, self._unanswered + is_due
        return is_due

    def win(self, winner: Attempt) -> None:
        self._silences.append(winner.longest_silence)
        self._rivals, self._slow_frame = 0, 0.0
        winner.is_listening, winner.frames = False, 0
        winner.silence = winner.longest_silence = winner.stuck_seconds = 0.0
        if len(self.attempts) > 1:
            self.end([it for it in self.attempts if it is not winner])

    def drop(self, ended: Attempt) -> None:
        self.attempts = [attempt for attempt in self.attempts if attempt is not ended]

    def end(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            self.drop(attempt)
            attempt.abort()
