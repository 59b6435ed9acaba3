"""Runs the benchmark and prints its tables. `make bench` builds the contenders and calls this."""

import argparse
import re
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from chart import draw_chart
from race import Contender, Race, Row

CEILING_FLOPS = 1e6  # in one call of ceiling.cpp
LONGEST_SECONDS = 2  # a slower row, as on a Vulkan driver that runs on the CPU, is checked but not raced
SHOWN_ONLY = "linalg/peer_eigen"  # linear algebra is rated against LAPACK and libtorch
OVER_PEER = "Over the fastest peer"
PAIRS = [("plain", "avx2"), ("no_xsimd", "plain"), ("plain", "baseline")]  # of our builds, compared where both run

# Ratios of speeds: by what is compared, then by group, then by row.
Ratios = dict[str, dict[str, dict[str, float]]]


def result_of(who: Contender) -> list[float]:
    return [float(word) for word in who.ask("result").split()]


def require_agreement(row: Row, results: dict[Contender, list[float]]) -> None:
    reference = list(results)[-1]
    size, *expected = results[reference]
    bound = row.tolerance * max(map(abs, expected))
    for who, (count, *values) in results.items():
        if count != size or not all(abs(a - b) <= bound for a, b in zip(values, expected)):
            error = max(abs(a - b) for a, b in zip(values, expected))
            raise SystemExit(f"{row.name}: {who.name} and {reference.name} differ by {error:.3g}, above {bound:.3g}")


def duration(seconds: float) -> str:
    unit, size = next((u, s) for u, s in (("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)) if seconds >= s or u == "ns")
    return f"{seconds / size:.{0 if seconds >= 100 * size else 1 if seconds >= 10 * size else 2}f} {unit}"


def share_of_ceiling(row: Row, speed_over_ceiling: float, seconds: float) -> str:
    if row.flops:
        share = speed_over_ceiling * row.flops / CEILING_FLOPS * (2 if row.is_f64 else 1) / row.threads
        return f"{row.flops / seconds / 1e9:.1f} GFLOP/s, {share:.0%}"
    return f"{row.bytes / seconds / 1e9:.1f} GB/s, {speed_over_ceiling / row.threads:.0%}"


def peak_memory(index: int, who: Contender) -> str:
    """In a new process, since the system remembers only one peak for each."""
    with closing(Contender(who.path)) as fresh:
        return f"{who.name} {float(fresh.ask(f'memory {index}')) / 2**20:.1f}"


def note(ratios: Ratios, comparison: str, group: str, row: Row, ratio: float) -> None:
    """Rows named "family: ..." are summed up apart from the rest of their group."""
    family, _, name = row.name.rpartition(": ")
    ratios[comparison].setdefault(f"{group}, {family}" if family else group, {})[name] = ratio


def measure(index: int, everyone: list[Contender], ceiling: Contender, rounds: int, ratios: Ratios) -> list[str]:
    """Races one row, and returns its cells: none if our contender declines it."""
    ours = everyone[0]
    group, row = ours.path.parent.name, ours.rows[index]
    if ours.ask(f"prepare {index}") != "1":
        return []
    able = [ours, *(who for who in everyone[1:] if who.ask(f"prepare {index}") == "1")]
    started = time.monotonic()
    results = {ours: result_of(ours)}
    is_too_slow = time.monotonic() - started > LONGEST_SECONDS
    require_agreement(row, results | {who: result_of(who) for who in able[1:]})
    if is_too_slow:
        return [row.name, f"over {LONGEST_SECONDS} s", *[""] * (len(everyone) + 1)]
    has_ceiling = bool(row.flops or row.bytes) and ceiling.ask(f"prepare {0 if row.flops else int(row.bytes)}") == "1"
    race = Race(able + [ceiling] * has_ceiling, rounds, enough_seconds=0.15 * rounds)

    cells = [row.name, *(duration(race.seconds(who)) if who in able else "" for who in everyone)]
    over_peers = [race.speed_over(ours, who) for who in able if who.is_peer and not who.path.match(SHOWN_ONLY)]
    if over_peers:
        note(ratios, OVER_PEER, group, row, min(over_peers))
    cells.append(f"{min(over_peers):.2f}x" if over_peers else "")
    cells.append(share_of_ceiling(row, race.speed_over(ours, ceiling), race.seconds(ours)) if has_ceiling else "")
    if row.compares_memory:
        cells[-1] = ", ".join(peak_memory(index, who) for who in able if who is ours or who.is_peer)
    builds = {who.name: who for who in able}
    for first, second in PAIRS:
        if first in builds and second in builds:
            note(ratios, f"{first} over {second}", group, row, race.speed_over(builds[first], builds[second]))
    return cells


def run_group(paths: list[Path], arguments: argparse.Namespace, ratios: Ratios) -> None:
    with ExitStack() as stack:
        ceiling, *everyone = (stack.enter_context(closing(Contender(path))) for path in [arguments.ceiling, *paths])
        everyone.sort(key=lambda who: who.is_peer)
        for who in everyone:
            if who.name == "baseline" and who.rows != everyone[0].rows:
                raise SystemExit(f"{who.path} was built from other cases: give BASELINE that version's header")
        picked = [i for i, row in enumerate(everyone[0].rows) if re.search(arguments.rows, row.name)]
        if not picked:
            return
        print(f"\n### {paths[0].parent.name}\n")
        print(*(f"- {who.name}: {who.description}" for who in everyone), "", sep="\n")
        last_title = "Peak memory in MiB" if everyone[0].rows[0].compares_memory else "Share of the ceiling"
        titles = ["Row", *(who.name for who in everyone), "/ peer", last_title]
        widths = [max(len(everyone[0].rows[i].name) for i in picked), *(9 for _ in everyone), 7, 20]

        def print_line(cells: list[str]) -> None:
            padded = [cells[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(cells[1:], widths[1:]))]
            print("| " + " | ".join(padded) + " |", flush=True)

        print_line(titles)
        print_line(["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        for index in picked:
            if cells := measure(index, everyone, ceiling, arguments.rounds, ratios):
                print_line(cells)


def print_summary(ratios: Ratios) -> None:
    for comparison, groups in ratios.items():
        print(f"\n### {comparison}\n\n| Group | Rows | Geometric mean | Worst row |\n|---|--:|--:|---|")
        for group, rows in groups.items():
            mean, worst = statistics.geometric_mean(rows.values()), min(rows, key=rows.__getitem__)
            print(f"| {group} | {len(rows)} | {mean:.2f}x | {rows[worst]:.2f}x, {worst} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ceiling", type=Path)
    parser.add_argument("contenders", type=Path, nargs="+", help="GROUP/NAME; a group's first build of ours is rated")
    parser.add_argument("--rows", default="", help="a regular expression that picks rows by name")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()

    ratios: Ratios = defaultdict(dict)
    for folder in dict.fromkeys(path.parent for path in arguments.contenders):
        run_group([path for path in arguments.contenders if path.parent == folder], arguments, ratios)
    print_summary(ratios)
    if arguments.chart and OVER_PEER in ratios:
        arguments.chart.write_text(draw_chart(ratios[OVER_PEER]))


if __name__ == "__main__":
    main()
