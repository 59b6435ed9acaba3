"""Counts the instructions of AArch64 calls under qemu, and simulates the hottest loop of each. `make neon` calls this.

Nothing here is a time. llvm-mca models a core's pipelines, and takes every load to hit the L1 cache and every branch to
be predicted.
"""

import argparse
import os
import re
import subprocess
from collections import Counter
from itertools import pairwise
from pathlib import Path

# For each core: qemu's processor, OpenBLAS's kernels, and llvm-mca's model. LLVM describes the A72 by the A57 that it
# refines. It does the same for the A76, which is quite another design, so that of its twin, the Neoverse N1, stands in.
CORES = {
    "A72": ("cortex-a72", "CORTEXA57", "cortex-a72"),
    "A76": ("cortex-a76", "NEOVERSEN1", "neoverse-n1"),
}
ITERATIONS = 200

# The instructions from a jump's target to the next jump, which is what qemu translates and logs as one.
Block = tuple[str, ...]


def trace(program: Path, sysroot: str, core: str) -> list[tuple[list[str], list[Block]]]:
    """What the program says of each call, and the blocks that the call ran, in order."""
    processor, kernels, _ = CORES[core]
    command = ["qemu-aarch64", "-L", sysroot, "-cpu", processor, "-d", "in_asm,exec,nochain", str(program)]
    environment = {**os.environ, "OPENBLAS_CORETYPE": kernels, "OPENBLAS_NUM_THREADS": "1"}
    blocks: dict[str, Block] = {}
    calls: list[list[Block]] = []
    translated: list[str] = []
    is_inside = False
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as qemu:
        assert qemu.stdout and qemu.stderr
        for line in qemu.stderr:
            if line.startswith("0x"):
                translated.append(line.split(None, 2)[2].strip())
            elif line.startswith("Trace"):
                if translated:  # a block runs as soon as it is translated
                    blocks[line], translated = tuple(translated), []
                if line.endswith(" mark_trace\n"):
                    is_inside = not is_inside
                    if is_inside:
                        calls.append([])
                elif is_inside:
                    calls[-1].append(blocks[line])
        descriptions = [line.rstrip("\n").split("\t") for line in qemu.stdout]
    if qemu.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed")
    return list(zip(descriptions, calls, strict=True))


def hottest_loop(call: list[Block]) -> list[str]:
    """The usual path from the block that runs the most instructions back to itself."""
    visits = Counter(call)
    hottest = max(visits, key=lambda block: (visits[block] > 1, visits[block] * len(block)))
    places = [place for place, block in enumerate(call) if block == hottest]
    paths = Counter(tuple(call[start:end]) for start, end in pairwise(places))
    return [instruction for block in paths.most_common(1)[0][0] for instruction in block]


def multiply_adds(loop: list[str]) -> int:
    """A multiplication starts a sum, and so counts as one too."""
    return sum(int(found[1]) for line in loop if (found := re.match(r"f(?:mla|mul)\s+v\d+\.(\d)", line)))


def cycles(mca: str, core: str, loop: list[str]) -> float:
    source = "\n".join(re.sub(r"^((?:b|bl|b\.\w+|[ct]bn?z|adrp?)\s.*)#0x\w+$", r"\1.", line) for line in loop)
    command = [mca, "-mtriple=aarch64", f"-mcpu={CORES[core][2]}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="neon.cpp, built; each loop is written to a file beside it")
    parser.add_argument("--sysroot", default="/usr/aarch64-linux-gnu")
    parser.add_argument("--mca", default="llvm-mca-19")
    parser.add_argument("--cores", nargs="+", choices=CORES, default=list(CORES))
    arguments = parser.parse_args()

    print("| Core | Row | Library | Instructions | Per element or multiply-add | In loop | Cycles per multiply-add |")
    print("|---|---|---|--:|--:|--:|--:|")
    for core in arguments.cores:
        calls = trace(arguments.program, arguments.sysroot, core)
        products = {row for (row, library, _), _ in calls if library == "OpenBLAS"}
        for (row, library, work), call in calls:
            if row not in products and core != arguments.cores[0]:
                continue  # our code is the same on every core
            count, loop = sum(map(len, call)), hottest_loop(call)
            name = re.sub(r"\W+", "_", f"{core} {row} {library}")
            arguments.program.with_name(f"{name}.s").write_text("\n".join(loop) + "\n")
            lanes = multiply_adds(loop) if row in products else 0
            simulated = f"{cycles(arguments.mca, core, loop) / lanes:.3f}" if lanes else ""
            print(f"| {core} | {row} | {library} | {count:,} | {count / int(work):.3f} | {len(loop)} | {simulated} |")


if __name__ == "__main__":
    main()
