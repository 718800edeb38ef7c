"""turnwise beside what the hardware can do, and beside itself on longer trajectories."""

import subprocess
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import workload
from trainers import header, run_turnwise

TURNS = [3, 30]


def rates(arguments: Namespace) -> list[str]:
    """Only products with the model's own matrices count as work: no attention, and no LoRA."""
    from transformers import AutoConfig

    model = AutoConfig.from_pretrained(arguments.model)
    heads = 2 * (model.num_attention_heads + model.num_key_value_heads)
    width = getattr(model, "head_dim", None) or model.hidden_size // model.num_attention_heads
    layer = model.hidden_size * (heads * width + 3 * model.intermediate_size)
    # Most tokens skip most of the last layer.
    per_token = 2 * layer * (model.num_hidden_layers - 1)
    script = Path(__file__).with_name("matrix_rate.py")
    peak = float(
        subprocess.check_output([sys.executable, script, arguments.device, arguments.dtype])
    )
    lines = header("Prompt tokens", "Pass", "GFLOP/s", f"Of the matrix rate, {peak / 1e9:.0f}")
    for tokens in arguments.prompt_tokens:
        work = workload.generate(arguments, tokens, rows_per_step=2)
        found = run_turnwise(work, arguments, reuse=False)
        written = work.rows_per_step * work.samples * work.new_tokens
        head = 2 * model.hidden_size * model.vocab_size * written
        # Frozen matrices need no gradient, so the way back is one product too.
        both_ways = 2 * (per_token * found.median("profile/backward_tokens") + head)
        for name, part, operations in [
            ("Prefill", "prefill", per_token * found.median("profile/prefill_tokens")),
            ("Forward and backward", "backward", both_ways),
        ]:
            rate = operations / found.median(f"profile/{part}_seconds")
            lines.append(f"| {tokens:,} | {name} | {rate / 1e9:.0f} | {rate / peak:.0%} |")
    return lines


def turns(arguments: Namespace) -> list[str]:
    columns = (f"{count} turns: {what}" for count in TURNS for what in ["seconds", "peak GB"])
    lines = header("Reuse", *columns, "Time")
    works = [workload.generate(arguments, 256, rows_per_step=1, turns=count) for count in TURNS]
    for reuse in [False, True]:
        short, long = (
            run_turnwise(replace(work, samples=4, new_tokens=16), arguments, reuse)
            for work in works
        )
        ratio = long.median() / short.median()
        lines.append(
            f"| {'On' if reuse else 'Off'} | {short.cells()} | {long.cells()} | {ratio:.1f}× |"
        )
    return lines
