"""Prints the time to compile a small program, and its stripped size, beside Eigen's. `make footprint` calls this."""

import argparse
import os
import shlex
import statistics
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "footprint"


def processor_seconds(command: list[str]) -> float:
    before = os.times()
    subprocess.run(command, check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", required=True, help="with its flags and include paths")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compiler, output = shlex.split(arguments.compiler), arguments.output
    output.mkdir(parents=True, exist_ok=True)

    library = str(output / "implementation.o")
    include_alone = ["-include", "nablatensor.hpp", "-x", "c++", os.devnull]
    sections = ["-ffunction-sections", "-fdata-sections"]
    once = processor_seconds([*compiler, *sections, "-DNABLA_IMPLEMENTATION", "-c", *include_alone, "-o", library])
    ours = str(SOURCES / "nabla.cpp")
    programs = {
        "Eigen": [str(SOURCES / "peer_eigen.cpp")],
        "header": [ours],
        "NABLA_SEPARATE": ["-DNABLA_SEPARATE", ours],
    }

    # A shared machine's speed drifts, so the programs take turns and a ratio is formed within each round.
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(arguments.rounds):
        for name, inputs in programs.items():
            seconds[name].append(processor_seconds([*compiler, "-c", *inputs, "-o", str(output / f"{name}.o")]))

    print("| Program | Compiles in | Over Eigen's | Stripped |\n|---|--:|--:|--:|")
    for name, times in seconds.items():
        program = output / name
        shared = [library, "-Wl,--gc-sections"] if name == "NABLA_SEPARATE" else []
        subprocess.run([*compiler, "-s", f"{program}.o", *shared, "-o", str(program)], check=True)
        subprocess.run([program.resolve()], check=True, stdout=subprocess.DEVNULL)
        ratio = statistics.median(time / eigen for time, eigen in zip(times, seconds["Eigen"], strict=True))
        print(f"| {name} | {statistics.median(times):.1f} s | {ratio:.2f}x | {program.stat().st_size / 1024:.0f} KiB |")
    print(f"\nThe file with NABLA_IMPLEMENTATION compiles in {once:.0f} s.")


if __name__ == "__main__":
    main()
