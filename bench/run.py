"""Runs the benchmark and prints its tables. `make bench` builds the contenders and calls this."""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from race import ENVIRONMENT, Contender, Race, Row
from report import PAIRS, Result, duration, report, save

CEILING_FLOPS = 1e6  # in one call of ceiling.cpp
LONGEST_SECONDS = 2  # a slower row, as on a Vulkan driver that runs on the CPU, is checked but not raced
MEMORY_PEERS = ("torch", "llama")  # JAX's peak would be that of its compiler


def result_of(who: Contender) -> list[float]:
    return [float(word) for word in who.ask("result").split()]


def require_agreement(row: Row, results: dict[Contender, list[float]]) -> None:
    reference = next(iter(results))
    size, *expected = results[reference]
    bound = row.tolerance * max(map(abs, expected))
    for who, (count, *values) in results.items():
        if count != size or not all(abs(a - b) <= bound for a, b in zip(values, expected)):
            error = max(abs(a - b) for a, b in zip(values, expected))
            raise SystemExit(f"{row.name}: {who.name} and {reference.name} differ by {error:.3g}, above {bound:.3g}")


def share_of_ceiling(row: Row, speed_over_ceiling: float, seconds: float) -> str:
    if row.flops:
        share = speed_over_ceiling * row.flops / CEILING_FLOPS * (2 if row.is_f64 else 1) / row.threads
        return f"{row.flops / seconds / 1e9:.1f} GFLOP/s, {share:.0%}"
    return f"{row.bytes / seconds / 1e9:.1f} GB/s, {speed_over_ceiling / row.threads:.0%}"


def peak_memory(row: Row, who: Contender) -> str:
    """In a new process, since the system remembers only one peak for each."""
    with closing(Contender(who.path)) as fresh:
        return f"{who.name} {float(fresh.ask(f'memory {who.rows.index(row)}')) / 2**20:.1f}"


def activation_bytes(row: Row, who: Contender) -> float:
    with closing(Contender(who.path)) as fresh:
        fresh.prepare(row)
        fresh.ask("time 3")
        return float(fresh.ask("activations"))


def measure(row: Row, everyone: list[Contender], ceiling: Contender, rounds: int) -> Result | None:
    """Races one row, unless our contender declines it."""
    ours = everyone[0]
    if not ours.prepare(row):
        return None
    able = [ours, *(who for who in everyone[1:] if who.prepare(row))]
    started = time.monotonic()
    results = {ours: result_of(ours)}
    is_too_slow = time.monotonic() - started > LONGEST_SECONDS
    require_agreement(row, results | {who: result_of(who) for who in able[1:]})
    hides_threads = row.threads > 1 and "threads" not in row.name
    result = Result(ours.path.parent.name, row.name + f", {row.threads} threads" * hides_threads)
    if is_too_slow:
        result.remark = f"over {LONGEST_SECONDS} s"
        return result
    has_ceiling = bool(row.flops or row.bytes) and ceiling.ask(f"prepare {0 if row.flops else int(row.bytes)}") == "1"
    race = Race(able + [ceiling] * has_ceiling, rounds, enough_seconds=0.15 * rounds)

    named = {who.name: who for who in able}
    result.seconds = {name: race.seconds(who) for name, who in named.items()}
    result.over_peers = {who.name: race.speed_over(ours, who) for who in able if who.is_peer}
    result.over_builds = {
        f"{a} over {b}": race.speed_over(named[a], named[b]) for a, b in PAIRS if a in named and b in named
    }
    if has_ceiling:
        result.remark = share_of_ceiling(row, race.speed_over(ours, ceiling), race.seconds(ours))
    if row.compares_memory:
        peaks = (peak_memory(row, who) for who in able if who is ours or who.name in MEMORY_PEERS)
        result.remark = ", ".join(peaks)
    if "compiled" in named and "plain" in named and row.threads == 1:
        result.activation_bytes = {name: activation_bytes(row, named[name]) for name in ("plain", "compiled")}
    return result


def run_group(paths: list[Path], arguments: argparse.Namespace) -> Iterator[Result]:
    with ExitStack() as stack:
        ENVIRONMENT["TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory())  # contenders are killed, not ended
        ceiling, *everyone = (stack.enter_context(closing(Contender(path))) for path in [arguments.ceiling, *paths])
        everyone.sort(key=lambda who: who.is_peer)
        picked = [row for row in everyone[0].rows if re.search(arguments.rows, row.name)]
        if not picked:
            return
        print(f"\n### {paths[0].parent.name}\n")
        print(*(f"- {who.name}: {who.description}" for who in everyone), "", sep="\n")
        remarks = {"Share of the ceiling"} if any(row.flops or row.bytes for row in picked) else set()
        remarks |= {"Peak memory in MiB" for row in picked if row.compares_memory}
        last_title = " / ".join(sorted(remarks))
        titles = ["Row", *(who.name for who in everyone), "/ peer", last_title]
        widths = [max(len(row.name) for row in picked), *(max(9, len(who.name)) for who in everyone), 7, 20]

        def print_line(cells: list[str]) -> None:
            padded = [cells[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(cells[1:], widths[1:]))]
            print("| " + " | ".join(padded) + " |", flush=True)

        print_line(titles)
        print_line(["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        for row in picked:
            if result := measure(row, everyone, ceiling, arguments.rounds):
                times = (duration(result.seconds[who.name]) if who.name in result.seconds else "" for who in everyone)
                ratio = result.over_fastest(with_eigen=False)
                print_line([result.row, *times, f"{ratio:.2f}x" if ratio else "", result.remark])
                yield result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ceiling", type=Path)
    parser.add_argument("contenders", type=Path, nargs="+", help="GROUP/NAME; a group's first build of ours is rated")
    parser.add_argument("--rows", default="", help="a regular expression that picks rows by name")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, help="a folder for results.json, report.md and speed.svg")
    arguments = parser.parse_args()

    results: list[Result] = []
    for folder in dict.fromkeys(path.parent for path in arguments.contenders):
        for result in run_group([path for path in arguments.contenders if path.parent == folder], arguments):
            results.append(result)
            if arguments.output:  # after each row, so that a run that is cut short loses nothing
                save(results, arguments.output)
    report(results, arguments.output)


if __name__ == "__main__":
    main()
