"""Times whole steps of the lookup recipe, sampling included, in sapwood and in TRL's GRPOTrainer.

Both get the same model, precision, prompts in the same order, reward and settings, each in a process of its own.

make peers && PYTHONPATH=.peers python benchmarks/lookup_step.py
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sapwood.config import load_config

EARLY_STEPS = 5


def run_sapwood(steps, precision, folder):
    import sapwood as sw

    run = sw.train(
        "lookup", out=folder, steps=steps, eval={"limit": 0}, policy={"precision": precision, "device": "cpu"}
    )
    return run.policy.precision, [(line["time/step"], line["reward"]) for line in run.metrics]


def run_trl(steps, precision, folder):
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from sapwood.tasks import Draw
    from sapwood.tasks.prompts import Prompts

    config = load_config("lookup")
    task, sampling = Prompts(config, Path(folder)), config.sampling
    tokenizer = AutoTokenizer.from_pretrained(config.model)
    rows = [example.values for step in range(steps) for _, example in task.pick(task.train, Draw(step + 1, step))]
    texts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False) for row in rows]
    data = {"prompt": [text + config.data.prefill for text in texts], "answer": [row["answer"] for row in rows]}
    rewards, seconds = [], []

    def reward(**columns):
        rewards.append(task.scorer.functions[0].call(**columns))
        return rewards[-1]

    class Clock(TrainerCallback):
        def on_step_begin(self, *arguments, **settings):
            self.began = time.perf_counter()

        def on_step_end(self, *arguments, **settings):
            seconds.append(time.perf_counter() - self.began)

    settings = GRPOConfig(
        output_dir=folder,
        max_steps=steps,
        per_device_train_batch_size=sampling.prompts * sampling.n,
        num_generations=sampling.n,
        max_completion_length=sampling.max_new_tokens,
        temperature=sampling.temperature,
        learning_rate=config.optim.lr,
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
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
    GRPOTrainer(
        model, reward, settings, train_dataset=Dataset.from_dict(data), processing_class=tokenizer, callbacks=[Clock()]
    ).train()
    return precision, list(zip(seconds, map(statistics.fmean, rewards), strict=True))


SYSTEMS = {"sapwood": run_sapwood, "trl": run_trl}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=load_config("lookup").steps, help="the first is not timed")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    parser.add_argument("--only", choices=SYSTEMS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more")
    if options.only:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(SYSTEMS[options.only](options.steps, options.precision, folder)))
        return

    # Once the task is learned, most groups have equal rewards and sapwood skips them, so early steps stand apart.
    early, precision, means = min(options.steps, 1 + EARLY_STEPS), options.precision, {}
    print(
        f"| System | Precision | Steps 2 to {options.steps} | Steps 2 to {early} | Mean reward |\n|---|---|---|---|---|"
    )
    for name in SYSTEMS:
        command = [sys.executable, __file__, "--only", name, "--steps", str(options.steps), "--precision", precision]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        precision, steps = json.loads(output.splitlines()[-1])
        seconds, rewards = zip(*steps, strict=True)
        whole, first = means[name] = statistics.fmean(seconds[1:]), statistics.fmean(seconds[1:early])
        print(f"| {name} | {precision} | {whole:.2f} s | {first:.2f} s | {statistics.fmean(rewards):.2f} |", flush=True)
    whole, first = (theirs / ours for ours, theirs in zip(means["sapwood"], means["trl"], strict=True))
    print(f"| Speed-up | | {whole:.1f}x | {first:.1f}x | |")


if __name__ == "__main__":
    main()
