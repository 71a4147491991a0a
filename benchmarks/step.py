"""Times whole GRPO steps with long answers, sampling included, in sapwood and in TRL's GRPOTrainer.

Both get the same model, precision, prompts, reward and settings, each in a process of its own.

make peers && PYTHONPATH=.peers python benchmarks/step.py
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, MAX_NEW_TOKENS, RATE = 8, 256, 1e-6
QUESTIONS = [
    "A train covers 180 km in 2.5 hours, and then 120 km in 1.5 hours. What is its mean speed? Explain every step.",
    "Explain in detail why the sky is blue by day and red at sunset.",
    "A shop sells pens in packs of 6 and of 10. Which totals can it not sell? Reason step by step.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
]
ROWS = [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]
sampled_tokens = []  # in each call of the reward


def reward(completion_ids, **columns):
    """Noise, so that no group has equal rewards and none is skipped."""
    sampled_tokens.append(sum(map(len, completion_ids)))
    return [random.random() for _ in completion_ids]


def run_sapwood(steps, precision, folder):
    import sapwood as sw

    run = sw.train(
        model=MODEL,
        data=ROWS,
        reward=reward,
        out=folder,
        steps=steps,
        sampling={"prompts": len(ROWS), "n": GROUP, "max_new_tokens": MAX_NEW_TOKENS},
        optim={"lr": RATE},
        eval={"share": 0},
        checkpoint={"every": 0},
        policy={"precision": precision, "device": "cpu"},
    )
    sampling = statistics.fmean(line["time/collect"] / line["time/step"] for line in run.metrics[1:])
    return run.policy.precision, [line["time/step"] for line in run.metrics], f"{sampling:.0%}"


def run_trl(steps, precision, folder):
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    seconds = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *arguments, **settings):
            self.began = time.perf_counter()

        def on_step_end(self, *arguments, **settings):
            seconds.append(time.perf_counter() - self.began)

    settings = GRPOConfig(
        output_dir=folder,
        max_steps=steps,
        # It samples all rows at once, and then takes a group to a pass, which keeps its logits within memory.
        per_device_train_batch_size=GROUP,
        gradient_accumulation_steps=len(ROWS),
        num_generations=GROUP,
        max_completion_length=MAX_NEW_TOKENS,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,  # on by default, and slower
        bf16=precision == "bf16",
        use_cpu=True,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    given = {"train_dataset": Dataset.from_list(ROWS * steps), "processing_class": AutoTokenizer.from_pretrained(MODEL)}
    GRPOTrainer(model, reward, settings, callbacks=[Clock()], **given).train()
    return precision, seconds, ""


SYSTEMS = {"sapwood": run_sapwood, "trl": run_trl}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    parser.add_argument("--only", choices=SYSTEMS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more")
    if options.only:
        with tempfile.TemporaryDirectory() as folder:
            precision, seconds, sampling = SYSTEMS[options.only](options.steps, options.precision, folder)
        tokens = sampled_tokens[1 - options.steps :]
        print(json.dumps([precision, statistics.fmean(seconds[1:]), statistics.fmean(tokens), sampling]))
        return

    precision, results = options.precision, []
    print("| System | Precision | A step | Tokens sampled in a step | Sampling's share |\n|---|---|---|---|---|")
    for name in SYSTEMS:
        command = [sys.executable, __file__, "--only", name, "--steps", str(options.steps), "--precision", precision]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        precision, seconds, tokens, sampling = json.loads(output.splitlines()[-1])
        results.append((seconds, tokens))
        print(f"| {name} | {precision} | {seconds:.1f} s | {tokens:,.0f} | {sampling} |", flush=True)
    (ours, our_tokens), (theirs, their_tokens) = results
    print(f"Speed-up: {theirs / ours:.1f}x a step, and {theirs / their_tokens / (ours / our_tokens):.1f}x a token.")


if __name__ == "__main__":
    main()
