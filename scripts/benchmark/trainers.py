"""Runs each trainer in a process of its own, and checks that it did the whole work."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import workload
from workload import Workload

SEQUENCES = workload.PROMPTS_PER_STEP * workload.SAMPLES
# Without these, TRL spends much of its time in page faults. turnwise tunes the allocator itself.
TRL_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_TOP_PAD_": "268435456",
}


@dataclass(frozen=True)
class Measurement:
    # Of each step but the first, which warms caches and the allocator.
    seconds: list[float]
    peak_gigabytes: float


def run_trl(work: Workload, folder: Path, micro_batch: int) -> Measurement:
    (folder / "workload.json").write_text(json.dumps(asdict(work)))
    script = Path(__file__).with_name("trl_steps.py")
    peak = run([sys.executable, str(script), str(folder), str(micro_batch)], TRL_ENVIRONMENT)
    steps = read_steps(folder / "trl.jsonl")
    for number, step in enumerate(steps, start=1):
        tokens = number * SEQUENCES * (work.prompt_tokens + workload.NEW_TOKENS)
        expect(step, {"num_tokens": tokens, "completions/mean_length": workload.NEW_TOKENS})
    return Measurement([step["seconds"] for step in steps[1:]], peak)


def run_turnwise(work: Workload, folder: Path, binary: str) -> Measurement:
    rows = [workload.trajectory(row, result) for row, result in enumerate(work.results)]
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings = {
        "output": str(folder / "run"),
        "model.name": workload.MODEL,
        "model.device": "cpu",
        "model.dtype": work.dtype,
        "model.lora_rank": workload.LORA_RANK,
        "model.lora_alpha": workload.LORA_ALPHA,
        "data.train": [str(folder / "rows.jsonl")],
        "prompts.memory_system": workload.SYSTEM,
        "prompts.memory_user": workload.USER,
        "rollout.group_size": workload.SAMPLES,
        "rollout.min_memory_tokens": workload.NEW_TOKENS,
        "rollout.max_memory_tokens": workload.NEW_TOKENS,
        "rollout.max_context_tokens": work.prompt_tokens,
        "loss.skip_ties": False,
        "train.steps": work.steps,
        "train.trajectories_per_step": workload.PROMPTS_PER_STEP,
        "train.learning_rate": workload.LEARNING_RATE,
    }
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items()
    ]
    (folder / "train.toml").write_text("".join(lines))
    peak = run([binary, "train", str(folder / "train.toml")], {})
    steps = read_steps(folder / "run" / "metrics.jsonl")
    whole_work = {
        "memory/mean_prompt_length": work.prompt_tokens,
        "memory/mean_length": workload.NEW_TOKENS,
        "memory/trained_sequences": SEQUENCES,
        "judge/trained_sequences": SEQUENCES,
        "skipped": False,
    }
    for step in steps:
        expect(step, whole_work)
    return Measurement([step["seconds"] for step in steps[1:]], peak)


def run(command: list[str], environment: dict[str, str]) -> float:
    """Returns the process's peak resident memory in GB."""
    process = subprocess.Popen(command, env=os.environ | environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"error: {' '.join(command)} failed")
    return usage.ru_maxrss * 1024 / 1e9


def read_steps(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def expect(step: dict[str, Any], expected: dict[str, Any]) -> None:
    for name, value in expected.items():
        if step[name] != value:
            raise SystemExit(f"error: `{name}` is {step[name]}, and the benchmark needs {value}")
