"""Times TRL's GRPOTrainer and turnwise on the same work, one after the other, on the CPU."""

import argparse
import os
import re
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import workload
from trainers import Measurement, run_trl, run_turnwise


def parse_arguments(has_bf16: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--turnwise", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[384, 1024], metavar="N")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not")
    parser.add_argument(
        "--dtype",
        choices=["bf16", "f32"],
        default="bf16" if has_bf16 else "f32",
        help="of both trainers; bf16 by default if the processor has it, as emulating it is slow",
    )
    parser.add_argument(
        "--trl-micro-batch",
        type=int,
        nargs="+",
        choices=[1, 2, 4, 8, 16],
        default=[2],
        help="TRL runs with each, and its fastest counts",
    )
    parser.add_argument("--no-trl", action="store_true", help="time only turnwise")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def median(found: Measurement) -> float:
    return statistics.median(found.seconds)


def row(tokens: int, trainer: str, found: Measurement, speed: str = "") -> str:
    seconds = f"{median(found):.1f} ({min(found.seconds):.1f} to {max(found.seconds):.1f})"
    return f"| {tokens} | {trainer} | {seconds} | {found.peak_gigabytes:.1f} | {speed} |"


def main() -> None:
    cpu = Path("/proc/cpuinfo").read_text()
    has_bf16 = "avx512_bf16" in cpu
    arguments = parse_arguments(has_bf16)
    # Imported late, so that --help is quick.
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(workload.MODEL)
    rows = []
    for tokens in arguments.prompt_tokens:
        try:
            work = workload.generate(tokenizer, tokens, arguments.dtype, arguments.steps + 1)
        except ValueError as error:
            raise SystemExit(f"error: --prompt-tokens {tokens}: {error}") from None
        with tempfile.TemporaryDirectory() as folder:
            ours = run_turnwise(work, Path(folder), arguments.turnwise)
            sizes = [] if arguments.no_trl else arguments.trl_micro_batch
            theirs = {size: run_trl(work, Path(folder), size) for size in sizes}
        rows += [row(tokens, f"TRL, micro-batch {size}", found) for size, found in theirs.items()]
        speed = f"{min(map(median, theirs.values())) / median(ours):.1f}×" if theirs else ""
        rows.append(row(tokens, "turnwise", ours, speed))

    name = re.search(r"model name\s*: (.*)", cpu)
    print(
        f"{name[1] if name else 'CPU'} {'with' if has_bf16 else 'without'} native bf16, "
        f"{len(os.sched_getaffinity(0))} cores; {arguments.dtype}; TRL {version('trl')}\n"
    )
    print("| Prompt tokens | Trainer | Seconds a step: median (range) | Peak GB | Speed-up |")
    print("|---|---|---|---|---|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
