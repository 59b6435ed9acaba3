"""Prints the time to compile a small program, and its stripped size, beside Eigen's. `make footprint` calls this."""

import argparse
import os
import shlex
import statistics
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "footprint"
SEPARATE, LIBRARY = "`NABLA_SEPARATE`", "`nablatensor.cpp`, once"


def processor_seconds(command: list[str]) -> float:
    before = os.times()
    subprocess.run(command, check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def stripped_size(link: list[str], program: Path) -> str:
    """Links the program, and makes sure that it runs."""
    subprocess.run([*link, "-s", "-o", str(program)], check=True)
    subprocess.run([program.resolve()], check=True, stdout=subprocess.DEVNULL)
    return f"{program.stat().st_size / 1024:.0f} KiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", required=True, help="with its flags and include paths")
    parser.add_argument("--header", required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compiler, output = shlex.split(arguments.compiler), arguments.output
    output.mkdir(parents=True, exist_ok=True)

    ours = str(SOURCES / "nabla.cpp")
    sections = ["-ffunction-sections", "-fdata-sections"]
    programs = {
        "Eigen": [str(SOURCES / "peer_eigen.cpp")],
        "header": [ours],
        "header without xsimd": ["-DNABLA_NO_XSIMD", ours],
        SEPARATE: ["-DNABLA_SEPARATE", ours],
        LIBRARY: [*sections, "-DNABLA_IMPLEMENTATION", "-include", arguments.header, "-x", "c++", os.devnull],
    }
    objects = {name: output / f"{number}.o" for number, name in enumerate(programs)}

    # A shared machine's speed drifts, so the programs take turns and a ratio is formed within each round.
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(arguments.rounds):
        for name, inputs in programs.items():
            seconds[name].append(processor_seconds([*compiler, "-c", *inputs, "-o", str(objects[name])]))

    print("| Program | Compiles in | Over Eigen's | Stripped |\n|---|--:|--:|--:|")
    for name, times in seconds.items():
        ratio = statistics.median(time / eigen for time, eigen in zip(times, seconds["Eigen"], strict=True))
        shared = [str(objects[LIBRARY]), "-Wl,--gc-sections"] if name == SEPARATE else []
        size = "" if name == LIBRARY else stripped_size([*compiler, str(objects[name]), *shared], output / "program")
        print(f"| {name} | {statistics.median(times):.1f} s | {ratio:.2f}x | {size} |")


if __name__ == "__main__":
    main()
