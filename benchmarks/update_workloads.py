"""Batches with the lengths and the sharing of real rollouts, filled with generated tokens.

update_shapes.json gives each row as [an earlier row, tokens in common with it, prompt length, response length].
The shapes are those of GSM8K questions and model solutions under SmolLM2's tokenizer.
"""

import json
import random
from pathlib import Path

SHAPES = json.loads(Path(__file__).with_name("update_shapes.json").read_text())


def build(name, seed=0, vocabulary=49152, shorten=0):
    """Sixteen rows. Up to `shorten` tokens are cut from the end of each, so that every seed has its own shape."""
    rng = random.Random(seed)
    sequences, rows = [], []
    for number, (earlier, common, prompt, response) in enumerate(SHAPES[name]):
        tokens = sequences[earlier][:common] if common else []
        sequences.append(tokens + rng.choices(range(vocabulary), k=prompt + response - common))
        answer = sequences[-1][prompt : prompt + response - rng.randint(0, shorten)]
        rows.append(
            {
                "prompt": sequences[-1][:prompt],
                "response": answer,
                "advantages": (-0.5, 0.5)[number % 2],
                "old_log_probs": [-12.0] * len(answer),
            }
        )
    return rows
