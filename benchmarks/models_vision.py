"""Times one PPO update of SmolVLM on 8 samples of one image prompt, in the tree and in rows.

python benchmarks/models_vision.py [--freeze-vision] [--cpu-time]
"""

import argparse
import statistics
import time

import numpy as np
import torch
from PIL import Image

import sapwood as sw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def samples(policy, count, new_tokens):
    pixels = np.full((256, 256, 3), 255, np.uint8)
    pixels[40:120, 40:120], pixels[140:220, 120:230] = (220, 30, 30), (30, 30, 220)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe the picture."}]}
    text = policy.processor.apply_chat_template([message], add_generation_prompt=True)
    media = policy.processor(text=text, images=[Image.fromarray(pixels)], do_image_splitting=False, return_tensors="pt")
    prompt = media.pop("input_ids")[0].tolist()
    batch = sw.sample(policy, [prompt], media=[media], n=count, max_new_tokens=new_tokens, seed=0)
    return batch.with_columns(advantages=np.linspace(-1, 1, count), old_log_probs=batch["rollout_log_probs"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--freeze-vision", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    batch, seconds = None, {}
    for layout in ("tree", "rows"):
        policy = sw.load_policy(MODEL, precision="fp32", layout=layout, freeze_vision=arguments.freeze_vision)
        batch = batch or samples(policy, arguments.samples, arguments.new_tokens)
        # At a rate of 0 the optimiser does all its work, and every repeat meets the same weights.
        learner = sw.Learner(policy, optimizer=lambda named: torch.optim.AdamW(named, lr=0.0, fused=True))
        learner.optim_step()  # its state is made once, outside the timing
        times = []
        for _ in range(arguments.repeats):
            start = clock()
            metrics = learner.update(batch, sw.losses.PPO())
            times.append(clock() - start)
        seconds[layout] = statistics.median(times)
        print(
            f"{layout}: {seconds[layout]:.2f} s, {metrics['tokens/computed']:.0f} tokens computed for "
            f"{metrics['tokens/scored']:.0f} scored, gradient norm {metrics['grad_norm']:.5f}, "
            f"largest gap to the sampler {metrics['sampler/current/max_abs_diff']:.1e}",
            flush=True,
        )
    print(f"The tree is {seconds['rows'] / seconds['tree']:.1f} times as fast.")


if __name__ == "__main__":
    main()
