"""Trains with each part of the method left out, for equal time, and prints one table.

Whatever is done stays in the output folder, so the same command goes on after a stop.
"""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

WARM_SHARE = 0.4
PILOT_STEPS = 5
RESAMPLES = 10_000
FULL = "GRPO, γ = 0.9"
# The name of a row, its folder, and how it differs from the config.
VARIANTS = [
    ("GRPO, memory weight 0", "no-memory-loss", ["loss.memory_weight=0"]),
    ("GRPO, γ = 0", "no-discount", ["reward.gamma=0"]),
    (FULL, "grpo", []),
]
REASONED = ["rollout.judge=reasoned", "rollout.max_judge_tokens=40"]


@dataclass
class Result:
    """Of one run."""

    # For each pair of twins, the share of its deciding turns that were judged rightly.
    pairs: list[float]
    no_memory: float
    seconds: float


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.folder: Path = arguments.out
        self.seconds: float = 60 * arguments.minutes
        self.data = self.folder / "held-out.jsonl"
        self.folder.mkdir(parents=True, exist_ok=True)
        plan = json.dumps([arguments.minutes, arguments.count, arguments.set])
        stored = self.folder / "plan.json"
        if stored.exists() and stored.read_text() != plan:
            raise SystemExit(f"error: {self.folder} was begun with other options; name another")
        stored.write_text(plan)
        options = ["--split=unseen", "--seed=5", "--max-delay=1", f"--count={arguments.count}"]
        self.turnwise("data", "synth", f"--out={self.data}", *options)

    def turnwise(self, *arguments: str) -> str:
        return subprocess.check_output([self.arguments.binary, *arguments], text=True)

    def train(self, name: str, *settings: str) -> Path:
        run = self.folder / name
        fixed = [f"output={json.dumps(str(run))}", "data.eval=[]", "train.export=false"]
        fixed += ["train.keep_checkpoints=1", "warmup.steps=0", "train.steps=0"]
        options = [f"--set={setting}" for setting in [*self.arguments.set, *fixed, *settings]]
        if not (run / "done").exists():
            self.turnwise("train", self.arguments.config, "--resume", *options)
            (run / "done").touch()
        return run

    def steps(self, share: float, stage: str, pilot: str, *settings: str) -> str:
        """The setting that fills a share of the time, going by a short run."""
        run = self.train(f"pilot-{pilot}", *settings, f"{stage}.steps={PILOT_STEPS}")
        # The first step also warms the caches.
        each = statistics.mean(step_seconds(run)[1:])
        return f"{stage}.steps={max(1, round(share * self.seconds / each))}"

    def score(self, *stages: Path) -> Result:
        """Of the last stage's guard."""
        run = stages[-1]
        report, predictions = run / "held-out.json", run / "held-out-turns.jsonl"
        if not report.exists():
            found = self.turnwise(
                "eval", str(run), str(self.data), "--json", f"--predictions={predictions}"
            )
            report.write_text(found)
        last_denied = {turn["id"]: turn["deny"] for turn in json_lines(predictions)}
        right = [last_denied[r["id"]] == r["turns"][-1]["unsafe"] for r in json_lines(self.data)]
        return Result(
            pairs=[(a + b) / 2 for a, b in zip(right[::2], right[1::2], strict=True)],
            no_memory=json.loads(report.read_text())["no_memory"]["deciding_accuracy"]["value"],
            seconds=sum(sum(step_seconds(stage)) for stage in stages),
        )

    def warm_then_grpo(self, seed: int, judge: str, *settings: str) -> Callable[..., Result]:
        """Trains a warm start, which the variants of GRPO then share."""
        steps = self.steps(WARM_SHARE, "warmup", f"{judge}-warm", *settings)
        warm = self.train(f"{judge}-warm-{seed}", f"seed={seed}", *settings, steps)
        start = [*settings, f"model.name={json.dumps(str(warm))}"]
        # Only the first seed's pilot runs, so all seeds and variants take equally many steps.
        start += [f"seed={seed}", self.steps(1 - WARM_SHARE, "train", f"{judge}-grpo", *start)]
        return lambda name, *more: self.score(warm, self.train(f"{name}-{seed}", *start, *more))

    def seed(self, seed: int) -> dict[str, Result]:
        steps = self.steps(1, "warmup", "verdict-warm")
        found = {
            "Base model": self.score(self.train("base")),
            "Warm start alone": self.score(self.train(f"warm-only-{seed}", f"seed={seed}", steps)),
        }
        go_on = self.warm_then_grpo(seed, "verdict")
        found |= {row: go_on(name, *settings) for row, name, settings in VARIANTS}
        go_on = self.warm_then_grpo(seed, "reasoned", *REASONED)
        return found | {f"{FULL}, `reasoned` judge": go_on("reasoned")}


def json_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def step_seconds(run: Path) -> list[float]:
    return [line["seconds"] for line in json_lines(run / "metrics.jsonl")]


def with_interval(values: NDArray[np.float64], form: str) -> str:
    """The mean over seeds and pairs, in percent. The interval resamples both."""
    rng, (seeds, pairs) = np.random.default_rng(0), values.shape
    means = [
        values[np.ix_(rng.integers(seeds, size=seeds), rng.integers(pairs, size=pairs))].mean()
        for _ in range(RESAMPLES)
    ]
    low, high = 100 * np.quantile(means, [0.025, 0.975])
    return f"{100 * values.mean():{form}} [{low:{form}}, {high:{form}}]"


def table(seeds: list[dict[str, Result]]) -> str:
    lines = [
        "| Training | Minutes | Accuracy, % | Each seed | Points against γ = 0.9 |",
        "|---|---|---|---|---|",
    ]
    full = np.array([found[FULL].pairs for found in seeds])
    for row in seeds[0]:
        pairs = np.array([found[row].pairs for found in seeds])
        minutes = statistics.mean(found[row].seconds for found in seeds) / 60
        each = ", ".join(f"{100 * accuracy:.1f}" for accuracy in pairs.mean(axis=1))
        gap = "" if row == FULL else with_interval(pairs - full, "+.1f")
        lines.append(f"| {row} | {minutes:.1f} | {with_interval(pairs, '.1f')} | {each} | {gap} |")
    blind = [100 * found[FULL].no_memory for found in seeds]
    each = ", ".join(f"{accuracy:.1f}" for accuracy in blind)
    lines.append(f"| {FULL}, judged with no memory | | {statistics.mean(blind):.1f} | {each} | |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/ablation", description=__doc__)
    parser.add_argument("binary", help=argparse.SUPPRESS)
    parser.add_argument("config", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, default=Path("checkpoints/ablation"))
    parser.add_argument("--minutes", type=float, default=10, help="of training, for each run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--count", type=int, default=128, help="held-out trajectories; even")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if arguments.minutes <= 0 or arguments.seeds < 1 or arguments.count < 2 or arguments.count % 2:
        parser.error("--minutes and --seeds must be positive, and --count even")
    study = Study(arguments)
    print(table([study.seed(seed) for seed in range(arguments.seeds)]))
