"""Makes the summary, the table of the rows that we lose and the chart, from the results.json of run.py."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from chart import draw_chart
from race import UNRATED_PEERS

# Our builds that are compared with each other.
PAIRS = [("plain", "native"), ("plain", "avx2"), ("no_xsimd", "plain"), ("plain", "baseline"), ("compiled", "plain")]
PEER_TITLES = {
    "torch": "libtorch with MKL",
    "torch_openblas": "libtorch with OpenBLAS",
    "openblas": "OpenBLAS",
    "onnxruntime": "ONNX Runtime",
    "jax": "JAX",
    "eigen": "Eigen",
    "eigen_avx2": "Eigen with AVX2",
    "llama": "llama.cpp",
}

# Ratios of speeds: by family, then by row.
Ratios = dict[str, dict[str, float]]


@dataclass
class Result:
    """One row's race. A ratio is above 1 where we are the faster."""

    group: str
    row: str
    seconds: dict[str, float] = field(default_factory=dict)  # by contender, the rated one first
    over_peers: dict[str, float] = field(default_factory=dict)
    over_builds: dict[str, float] = field(default_factory=dict)
    remark: str = ""
    activation_bytes: dict[str, float] = field(default_factory=dict)  # by build, where a model is also compiled

    def family_and_name(self) -> tuple[str, str]:
        """Rows named "family: ..." are summed up apart from the rest of their group."""
        family, _, name = self.row.rpartition(": ")
        return f"{self.group}, {family}" if family else self.group, name

    def over_fastest(self, with_eigen: bool) -> float | None:
        ratios = [ratio for peer, ratio in self.over_peers.items() if with_eigen or peer not in UNRATED_PEERS]
        return min(ratios, default=None)


def duration(seconds: float) -> str:
    unit, size = next((u, s) for u, s in (("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)) if seconds >= s or u == "ns")
    return f"{seconds / size:.{0 if seconds >= 100 * size else 1 if seconds >= 10 * size else 2}f} {unit}"


def collect(results: list[Result], ratio_of: Callable[[Result], float | None]) -> Ratios:
    ratios: Ratios = defaultdict(dict)
    for result in results:
        if ratio := ratio_of(result):
            family, name = result.family_and_name()
            ratios[family][name] = ratio
    return ratios


def table(title: str, head: str, alignment: str, lines: list[list[str]]) -> str:
    body = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return f"\n### {title}\n\n| {head} |\n|{alignment}|\n{body}" if lines else ""


def summary(title: str, ratios: Ratios) -> str:
    lines = []
    for family, rows in ratios.items():
        mean, worst = statistics.geometric_mean(rows.values()), min(rows, key=rows.__getitem__)
        lines.append([family, str(len(rows)), f"{mean:.2f}x", f"{rows[worst]:.2f}x, {worst}"])
    return table(title, "Group | Rows | Geometric mean | Worst row", "---|--:|--:|---", lines)


def lost_rows(results: list[Result]) -> str:
    """Each row stands with its fastest peer. If that is Eigen, the last column rates us against the others."""
    lines = []
    for result in results:
        if (ratio := result.over_fastest(with_eigen=True)) and round(ratio, 2) < 1:
            peer = min(result.over_peers, key=result.over_peers.__getitem__)
            ours = duration(next(iter(result.seconds.values())))
            theirs = f"{duration(result.seconds[peer])}, {PEER_TITLES.get(peer, peer)}"
            others = result.over_fastest(with_eigen=False) if peer in UNRATED_PEERS else None
            name = result.family_and_name()[1]
            lines.append([result.group, name, ours, theirs, f"{ratio:.2f}x", f"{others:.2f}x" if others else ""])
    head = "Group | Row | Ours | Fastest peer | Ratio | Without Eigen"
    return table("The rows that we lose", head, "---|---|--:|--:|--:|--:", lines)


def compiled_rows(results: list[Result]) -> str:
    lines = []
    for result in results:
        if speed := result.over_builds.get("compiled over plain"):
            eager, compiled = (result.activation_bytes.get(build) for build in ("plain", "compiled"))
            memory = [f"{eager / 1024:,.0f}", f"{compiled / eager:.2f}"] if eager and compiled else ["", ""]
            lines.append([result.group, result.row, f"{speed:.2f}x", *memory])
    head = "Group | Row | Speed over eager | Eager activations, KiB | Compiled over those"
    return table("Compiled models", head, "---|---|--:|--:|--:", lines)


def save(results: list[Result], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(json.dumps(vars(result)) for result in results)
    (folder / "results.json").write_text(f"[\n{lines}\n]\n")


def report(results: list[Result], folder: Path | None) -> None:
    """Prints the tables. Given a folder, it writes them and the chart there too."""
    rated = collect(results, lambda result: result.over_fastest(with_eigen=False))
    has_eigen = {result.family_and_name()[0] for result in results if UNRATED_PEERS & set(result.over_peers)}
    with_eigen = collect(results, lambda result: result.over_fastest(with_eigen=True))
    text = summary("Over the fastest peer", rated)
    text += summary("With Eigen among the peers", {name: with_eigen[name] for name in with_eigen if name in has_eigen})

    def builds_summary(pair: str) -> str:
        return summary(pair, collect(results, lambda result: result.over_builds.get(pair)))

    text += "".join(builds_summary(f"{a} over {b}") for a, b in PAIRS) + compiled_rows(results) + lost_rows(results)
    print(text, end="")
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.md").write_text(text.lstrip())
        if rated:
            (folder / "speed.svg").write_text(draw_chart(rated))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="of a row that is in several files, the last counts")
    parser.add_argument("--output", type=Path, help="a folder for report.md and speed.svg")
    arguments = parser.parse_args()
    rows = {(row["group"], row["row"]): row for path in arguments.results for row in json.loads(path.read_text())}
    report([Result(**row) for row in rows.values()], arguments.output)


if __name__ == "__main__":
    main()
