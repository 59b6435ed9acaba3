"""Prints the share of the library's lines that the tests ran, and fails under 95%.

Usage: coverage.py STATEMENTS UNCOVERED EXPORT...
It reads what clang-query says to statements.query and what `llvm-cov export` gives, and writes the uncovered lines.

llvm-cov's own figure leaves out the templates that nothing instantiates, so the lines come from the syntax tree.
"""

import bisect
import json
import os
import re
import sys
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

REQUIRED_PERCENT = 95
GAP_REGION = 3

Position = tuple[int, int]
Statements = dict[str, dict[Position, Position]]


@cache
def relative(path: str) -> str:
    return os.path.relpath(path)


def read_statements(text: str) -> Statements:
    """For each file and statement, where the lambda that holds it starts. A macro's statements are in its text."""
    statements: Statements = defaultdict(dict)
    for match in text.split("Match #")[1:]:
        notes = re.findall(r"^(\S+):(\d+):(\d+): note: (.*)", match, re.MULTILINE)
        path, line, column, last = notes[-1]
        is_held = "holder" in notes[0][3] and "root" in last
        if relative(path).startswith("src/"):
            holder = (int(notes[0][1]), int(notes[0][2])) if is_held else (0, 0)
            statements[relative(path)][int(line), int(column)] = holder
    return statements


def lines_run(functions: list[dict], statements: Statements) -> set[tuple[str, int]]:
    """A statement ran if, in some instantiation of its own function, the smallest region around it did."""
    ordered = {path: sorted(positions) for path, positions in statements.items()}
    lines = set()
    for function in functions:
        for number, path in enumerate(map(relative, function["filenames"])):
            regions = [region for region in function["regions"] if region[5] == number and region[7] != GAP_REGION]
            if path not in ordered or not regions:
                continue
            regions.sort(key=lambda region: (region[0], region[1], -region[2], -region[3]))
            counts = {}
            for region in regions:
                first, last = (bisect.bisect_left(ordered[path], tuple(end)) for end in (region[:2], region[2:4]))
                counts.update(dict.fromkeys(ordered[path][first:last], region[4]))
            start = tuple(regions[0][:2])
            lines |= {(path, at[0]) for at, count in counts.items() if count > 0 and statements[path][at] <= start}
    return lines


def main() -> int:
    query, listing, *exports = map(Path, sys.argv[1:])
    statements = read_statements(query.read_text())
    lines = {(path, line) for path, positions in statements.items() for line, _ in positions}
    functions = [function for export in exports for function in json.loads(export.read_text())["data"][0]["functions"]]
    uncovered = sorted(lines - lines_run(functions, statements))
    sources = {path: Path(path).read_text().split("\n") for path in statements}
    listing.write_text("".join(f"{path}:{line}: {sources[path][line - 1].strip()}\n" for path, line in uncovered))

    sizes = Counter(path for path, _ in lines)
    for path, count in Counter(path for path, _ in uncovered).most_common(10):
        print(f"{path:36} {count:4} of {sizes[path]:4} lines not run")
    percent = 100 * (1 - len(uncovered) / len(lines))
    print(f"{percent:.1f}% of {len(lines)} lines ran; the other {len(uncovered)} are in {listing}")
    return 0 if percent >= REQUIRED_PERCENT else 1


if __name__ == "__main__":
    sys.exit(main())
