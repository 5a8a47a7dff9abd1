"""The trial's clock. Exactly one bucket runs at any moment, so the buckets add up to wall time."""

import time
from collections.abc import Callable, Mapping

BUCKETS = ("setup", "training", "eval", "logging", "checkpoint", "recompile")


class Clock:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        self._totals = dict.fromkeys(BUCKETS, 0.0)
        self.bucket = "setup"
        self._since = now()

    def switch(self, bucket: str) -> float:
        """Ends the running bucket and returns how long it ran. Wait for the device first."""
        now = self.now()
        elapsed = now - self._since
        self._totals[self.bucket] += elapsed
        self.bucket, self._since = bucket, now
        return elapsed

    def seconds(self, bucket: str) -> float:
        running = self.now() - self._since if bucket == self.bucket else 0.0
        return self._totals[bucket] + running

    def totals(self) -> dict[str, float]:
        totals = dict(self._totals)
        totals[self.bucket] += self.now() - self._since
        return totals

    def add(self, earlier: Mapping[str, float]) -> None:
        """Continues from a checkpoint's buckets."""
        for bucket, seconds in earlier.items():
            self._totals[bucket] += seconds

    def move(self, seconds: float, source: str, destination: str) -> None:
        self._totals[source] -= seconds
        self._totals[destination] += seconds
