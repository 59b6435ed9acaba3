"""Times contenders against each other on a machine whose speed drifts.

They take turns in short slices, so a drift hits all of them alike, and a comparison is the median of the ratios within
each round. Whoever is not on turn is stopped, since idle threads of OpenMP, OpenBLAS and NablaTensor all spin. A peer
that is far behind the fastest leaves the race early.
"""

import math
import os
import signal
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path

SLICE_SECONDS = 0.01
LONG_SECONDS = 0.05  # a call that takes this long needs no warming up
# These would override OpenBLAS's own choice of kernel and block sizes.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
UNRATED_PEERS = {"eigen", "eigen_avx2"}  # the summary is given both without and with them


@dataclass(frozen=True)
class Row:
    """The struct of the same name in contender.hpp."""

    threads: int
    is_f64: bool
    flops: float
    bytes: float
    tolerance: float
    compares_memory: bool
    name: str


class Contender:
    """A running program that follows contender.hpp."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name.removeprefix("peer_")
        self.is_peer = path.name.startswith("peer_")
        self.process = subprocess.Popen(
            [path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT
        )
        self.description = self._read()
        lines = [self._read().split(maxsplit=6) for _ in range(int(self._read()))]
        self.rows = [
            Row(int(t), d == "1", float(f), float(b), float(e), m == "1", name) for t, d, f, b, e, m, name in lines
        ]
        self._pause()

    def _read(self) -> str:
        assert self.process.stdout
        line: str = self.process.stdout.readline()
        if not line:
            raise SystemExit(f"{self.path} ended with status {self.process.wait()}")
        return line.strip()

    def _pause(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def ask(self, *commands: str) -> str:
        """Lets the program run for these commands, and returns its answer to the last."""
        assert self.process.stdin
        print(*commands, file=self.process.stdin, flush=True)
        self.process.send_signal(signal.SIGCONT)
        answers = [self._read() for _ in commands]
        self._pause()
        return answers[-1]

    def prepare(self, row: Row) -> bool:
        """Whether the program does this row. One that was built from older cases may not know it."""
        return row in self.rows and self.ask(f"prepare {self.rows.index(row)}") == "1"

    def rough_seconds(self) -> float:
        """Per call. Finding out warms the caches and the allocator."""
        seconds, calls = float(self.ask("time 1")), 1
        if seconds < LONG_SECONDS:
            while (seconds := float(self.ask(f"time {calls}"))) * calls < SLICE_SECONDS / 8:
                calls *= 8
        return seconds

    def time_slice(self, calls: int) -> float:
        """Seconds per call. Unless one call fills the slice, a few go first to wake the threads and refill caches."""
        warm_up = [f"time {calls // 8 + 1}"] if calls > 1 else []
        return float(self.ask(*warm_up, f"time {calls}"))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Race:
    """A race of long calls ends early: after five rounds if it took `enough_seconds`, after three if thrice that."""

    def __init__(self, contenders: list[Contender], rounds: int, enough_seconds: float) -> None:
        rough = {who: who.rough_seconds() for who in contenders}
        calls = {who: math.ceil(SLICE_SECONDS / seconds) for who, seconds in rough.items()}
        self.times = {
            who: [seconds if seconds >= LONG_SECONDS else who.time_slice(calls[who])] for who, seconds in rough.items()
        }
        for done in range(1, rounds):
            spent = sum(sum(times) * calls[who] for who, times in self.times.items())
            if done >= 3 and done % 2 == 1 and spent > enough_seconds * (3 if done == 3 else 1):
                break
            contenders = [who for who in contenders if not self._is_far_behind(who, 4 if done == 1 else 1.6)]
            # The order alternates, so that nobody always runs on what the same rival left in the caches.
            for who in contenders if done % 2 == 0 else reversed(contenders):
                self.times[who].append(who.time_slice(calls[who]))

    def _is_far_behind(self, who: Contender, factor: float) -> bool:
        """Whether a peer's best turn took `factor` times as long as another's worst."""
        rivals = [times for rival, times in self.times.items() if rival.is_peer and rival.name not in UNRATED_PEERS]
        return who.is_peer and any(min(self.times[who]) > factor * max(times) for times in rivals)

    def seconds(self, who: Contender) -> float:
        return statistics.median(self.times[who])

    def speed_over(self, who: Contender, rival: Contender) -> float:
        """Above 1 when `who` is the faster."""
        if len(self.times[who]) != len(self.times[rival]):  # one left early
            return self.seconds(rival) / self.seconds(who)
        return statistics.median(theirs / ours for ours, theirs in zip(self.times[who], self.times[rival]))
