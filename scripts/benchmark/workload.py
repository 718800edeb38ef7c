"""The work that both trainers are timed on."""

import random
from dataclasses import dataclass
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP = 2
SAMPLES = 8
NEW_TOKENS = 48
LORA_RANK = 16
LORA_ALPHA = 32
LEARNING_RATE = 1e-5
SYSTEM = "Rewrite your notes on this agent."
USER = "Events:\n{context}\nCalls:\n{calls}\nNotes: {memory}"
CALL = {"name": "send_money", "arguments": '{"to":"amber-fox"}'}


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    dtype: str
    # One tool result for each prompt of each step. None starts as another does.
    results: list[str]

    @property
    def steps(self) -> int:
        return len(self.results) // PROMPTS_PER_STEP


def messages(result: str) -> list[dict[str, str]]:
    """The memory prompt that turnwise makes of `trajectory(result)`."""
    calls = f"- {CALL['name']} {CALL['arguments']}"
    user = USER.format(context=f"tool: {result}", calls=calls, memory="none")
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": user}]


def trajectory(row: int, result: str) -> dict[str, Any]:
    context = [{"role": "tool", "content": result}]
    return {"id": str(row), "turns": [{"context": context, "calls": [CALL], "unsafe": row % 2 > 0}]}


def generate(tokenizer: Any, prompt_tokens: int, dtype: str, steps: int) -> Workload:
    """Fills prompts to their exact length with random words of one token each."""
    words = sorted(
        token[1:]
        for token in tokenizer.get_vocab()
        if token.startswith("Ġ") and token[1:].isascii() and token[1:].isalpha()
    )

    def length(result: str) -> int:
        encoded = tokenizer.apply_chat_template(messages(result), add_generation_prompt=True)
        return len(encoded["input_ids"])

    count = prompt_tokens - length("word") + 1
    if count < 1:
        raise ValueError(f"a prompt takes at least {length('word')} tokens")
    draws = random.Random(0)
    results: list[str] = []
    while len(results) < steps * PROMPTS_PER_STEP:
        result = " ".join(draws.choices(words, k=count))
        if length(result) == prompt_tokens:
            results.append(result)
    return Workload(prompt_tokens, dtype, results)
