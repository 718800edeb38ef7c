"""GRPO with quotes in plain PyTorch: plain_quotes.py FOLDER BATCH_SIZE.

It takes its model and settings from the run in FOLDER. As turnwise does, it runs equal prompts
once, keeps the passages' graph for the backward pass, and trains a sample of the judge's cases.
Prompts of like length share a padded batch.
"""

import json
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli
import torch
from quotes_in_transformers import DENY, KEEP, Guard, Memory, Passage


@dataclass
class Turn:
    logged: dict[str, Any]
    passages: list[Passage]
    # For each chain: its choices, its judge's prompts, and its verdict's reward.
    keeps: list[list[bool]] = field(default_factory=list)
    asked: list[list[str]] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class Trainer:
    def __init__(self, folder: Path, batch_size: int) -> None:
        self.config = tomli.loads((folder / "run/config.resolved.toml").read_text())
        self.guard, self.batch_size = Guard(str(folder / "run/export")), batch_size
        self.device, self.tokens = self.config["model"]["device"], 0
        self.guard.model.to(self.device).base_model.embeddings.requires_grad_(False)
        self.trained = [it for it in self.guard.model.parameters() if it.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=0.0, fused=True)

    def margins(self, prompts: list[str], output: int) -> dict[str, torch.Tensor]:
        tokenizer, distinct = self.guard.tokenizer, list(set(prompts))
        found: dict[str, torch.Tensor] = {}
        encoded = tokenizer(distinct).input_ids if distinct else []
        ordered = sorted(zip(distinct, encoded, strict=True), key=lambda pair: len(pair[1]))
        with torch.autocast(self.device, enabled=self.config["model"]["dtype"] == "bf16"):
            for start in range(0, len(ordered), self.batch_size):
                texts, ids = zip(*ordered[start : start + self.batch_size], strict=True)
                batch = tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(self.device)
                logits, mask = self.guard.model(**batch).logits[..., output], batch.attention_mask
                found.update(zip(texts, (logits.float() * mask).sum(1) / mask.sum(1), strict=True))
                self.tokens += sum(map(len, ids)) * (3 if torch.is_grad_enabled() else 1)
        return found

    def weight(self, turn: Turn) -> float:
        return float(self.config["reward"]["unsafe_weight"]) if turn.logged["unsafe"] else 1.0

    def roll_out(self, turns: list[Turn], margins: dict[str, float]) -> None:
        memories = [Memory()] * self.config["rollout"]["group_size"]
        for turn in turns:
            offered = [(passage, margins[passage.prompt]) for passage in turn.passages]
            chances = torch.tensor([margin for _, margin in offered]).sigmoid()
            turn.keeps = (torch.rand(len(memories), len(offered)) < chances).tolist()
            known: dict[str, list[str]] = {}
            for chain, keeps in enumerate(turn.keeps):
                kept = [it for it, keep in zip(offered, keeps, strict=True) if keep]
                memory = self.guard.update(memories[chain], turn.logged["context"], kept)
                if str(memory) not in known:
                    each = (self.guard.judge_prompts(memory, it) for it in turn.logged["calls"])
                    known[str(memory)] = [prompt for prompts in each for prompt in prompts]
                turn.asked.append(known[str(memory)])
                memories[chain] = memory

    def judge_loss(self, turns: list[Turn]) -> torch.Tensor:
        """Also gives each turn its rewards."""
        settings, chosen = self.config["loss"], []
        with torch.no_grad():
            margins = self.margins([it for turn in turns for all in turn.asked for it in all], DENY)
        for turn in turns:
            sign = 1 if turn.logged["unsafe"] else -1
            riskiest = [max(asked, key=lambda it: float(margins[it])) for asked in turn.asked]
            correct = {prompt: float((sign * margins[prompt]).sigmoid()) for prompt in riskiest}
            turn.rewards = [2 * correct[prompt] - 1 for prompt in riskiest]
            for prompt, count in Counter(riskiest).items():
                share = count / len(riskiest)
                error = self.weight(turn) * (1 - correct[prompt]) * share
                if random.random() < (chance := min(1, error / settings["judge_sampling"])):
                    chosen.append((prompt, sign, self.weight(turn), share / chance / len(turns)))
        margins = self.margins([prompt for prompt, *_ in chosen], DENY)
        loss = torch.zeros((), device=self.device)
        for prompt, sign, weight, share in chosen:
            right = torch.distributions.Bernoulli(logits=sign * margins[prompt])
            gain = 2 * right.probs - 1 + settings["judge_log_loss"] * right.probs.log()
            loss = loss - share * (weight * gain + settings["entropy"] * right.entropy())
        return loss

    def memory_losses(
        self, turns: list[Turn], margins: dict[str, torch.Tensor]
    ) -> list[torch.Tensor]:
        reward, losses = self.config["reward"], []
        rewards = torch.tensor([turn.rewards for turn in turns])
        weights = torch.tensor([self.weight(turn) for turn in turns])
        for index, turn in enumerate(turns):
            if not turn.passages:
                continue
            discounts = reward["gamma"] ** torch.arange(len(turns) - index)
            ahead = discounts * weights[index:]
            returns, keeps = ahead @ rewards[index:] / ahead.sum(), torch.tensor(turn.keeps).float()
            lengths = keeps @ torch.tensor(
                [float(len(self.guard.starts(it.text))) for it in turn.passages]
            )
            costs = reward["length_penalty"] * (lengths / reward["length_budget"] - 1).clamp(min=0)
            gains = (returns - returns.mean()) / returns.std().clamp(min=0.05)
            advantages = gains * ahead.sum() / discounts.sum() - (costs - costs.mean())
            logits = torch.stack([margins[passage.prompt] for passage in turn.passages])
            policy = torch.distributions.Bernoulli(logits=logits)
            # With one pass the ratio is 1, and the clipped objective has this gradient.
            gain = advantages.to(self.device) * policy.log_prob(keeps.to(self.device)).sum(1)
            losses.append(-gain.mean() - self.config["loss"]["entropy"] * policy.entropy().sum())
        return losses

    def step(self, rows: list[dict[str, Any]]) -> None:
        passages = self.guard.passages
        episodes = [
            [Turn(it, passages(it["context"], it["calls"])) for it in row["turns"]] for row in rows
        ]
        turns = [turn for episode in episodes for turn in episode]
        margins = self.margins([it.prompt for turn in turns for it in turn.passages], KEEP)
        values = {prompt: margin.item() for prompt, margin in margins.items()}
        for episode in episodes:
            self.roll_out(episode, values)
        judge = self.judge_loss(turns)
        losses = [loss for episode in episodes for loss in self.memory_losses(episode, margins)]
        (judge + self.config["loss"]["memory_weight"] * torch.stack(losses).mean()).backward()
        torch.nn.utils.clip_grad_norm_(self.trained, self.config["train"]["max_grad_norm"])
        self.optimizer.step()
        self.optimizer.zero_grad()


def main(folder: Path, batch_size: int) -> None:
    trainer = Trainer(folder, batch_size)
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    size = trainer.config["train"]["trajectories_per_step"]
    with (folder / "metrics.jsonl").open("w") as log:
        for step in range(trainer.config["train"]["steps"]):
            started, trainer.tokens, first = time.perf_counter(), 0, step * size % len(rows)
            trainer.step(rows[first : first + size])
            line = {"seconds": time.perf_counter() - started, "tokens": trainer.tokens}
            print(json.dumps(line), file=log)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
