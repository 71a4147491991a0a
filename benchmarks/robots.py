"""A robot update on SmolVLM: sapwood against computing every padded call with full logits.

    python benchmarks/robots.py [--decoding parallel|autoregressive] [--episodes 2] [--calls 4] [--repeats 2]

Episodes end at evenly spread steps, halfway on average. Both sides train all weights in fp32 and must agree on the
loss and gradient. Times are the CPU time of the forward and backward passes, the least of the repeats.
"""

import argparse
import time

import numpy as np
import torch

import sapwood as sw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FIRST_ID, STOP_ID, ACTION_DIM, TEMPERATURE = 48896, 49279, 7, 1.6


def trajectories(processor, decoding, episodes, calls):
    chunk = 8 if decoding == "parallel" else 1
    content = [{"type": "image"}, {"type": "text", "text": "What action should the robot take to open the drawer?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    frames = np.random.default_rng(0).integers(256, size=(episodes * calls, 1, 256, 256, 3), dtype=np.uint8)
    inputs = processor(text=[text] * len(frames), images=[list(frame) for frame in frames], return_tensors="pt")
    data = {name: inputs[name].unflatten(0, (episodes, calls)) for name in ("input_ids", "pixel_values")}
    data["responses"] = torch.randint(FIRST_ID, FIRST_ID + 256, (episodes, calls, chunk * ACTION_DIM))
    if decoding == "autoregressive":
        data["input_ids"] = torch.cat([data["input_ids"], data["responses"]], -1)
    data["finish_step"] = ((torch.arange(episodes) + 0.5) / episodes * calls * chunk).ceil().long()
    data["advantages"] = torch.randn(episodes, 1).expand(-1, calls * chunk * ACTION_DIM)
    return data | {"attention_mask": torch.ones_like(data["input_ids"])}


def padded_log_probs(model, data, episode, decoding):
    """[T * K] from one pass over all of an episode's calls, as SimpleVLA-RL's actor makes it."""
    ids, responses, pixels = (data[name][episode] for name in ("input_ids", "responses", "pixel_values"))
    count = responses.shape[1]
    if decoding == "autoregressive":
        logits = model(input_ids=ids, pixel_values=pixels, use_cache=False).logits[:, -count - 1 : -1]
    else:
        stop = torch.full((len(ids), 1), STOP_ID)
        ids = torch.cat([ids, responses, stop], 1)
        kept = torch.ones(ids.shape[1], 1)
        kept[-count - 1 : -1] = 0
        with model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: output * kept):
            logits = model(input_ids=ids, pixel_values=pixels, use_cache=False, is_causal=False).logits
        logits, responses = logits[:, -count - 2 : -2, FIRST_ID : FIRST_ID + 256], responses - FIRST_ID
    return (logits / TEMPERATURE).log_softmax(-1).gather(-1, responses[..., None]).flatten()


def padded_update(model, data, decoding):
    total, old = 0.0, []
    for episode, steps in enumerate(data["finish_step"]):
        log_probs, scored = padded_log_probs(model, data, episode, decoding), slice(steps * ACTION_DIM)
        old.append(log_probs.detach())
        ratio, advantages = (log_probs - old[-1])[scored].exp(), data["advantages"][episode, scored]
        losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.28))
        loss = losses.mean() / len(data["finish_step"])
        loss.backward()
        total += loss.item()
    data["old_log_probs"] = torch.stack(old)
    return total


def sapwood_update(learner, data, decoding):
    batch = sw.Rollouts.from_trajectories(data, action_dim=ACTION_DIM, decoding=decoding, temperature=TEMPERATURE)
    return learner.forward_backward(batch, sw.losses.PPO(clip_high=0.28, aggregate="episode-mean-token-mean"))["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decoding", choices=["parallel", "autoregressive"], default="parallel")
    for name, default in {"episodes": 2, "calls": 4, "repeats": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.manual_seed(0)
    actions = sw.ActionTokens(FIRST_ID, decoding=options.decoding)
    learner = sw.Learner(sw.load_policy(MODEL, actions=actions, precision="fp32", device="cpu"))
    model, processor = learner.policy.model, learner.policy.processor
    # 256 patches a frame, as OpenVLA has. SmolVLM pools them into 16 tokens.
    processor.image_processor.size = processor.image_processor.max_image_size = {"longest_edge": 256}
    processor.image_processor.do_image_splitting, processor.image_seq_len = False, 16
    data = trajectories(processor, options.decoding, options.episodes, options.calls)

    seconds, results = {"padded": [], "sapwood": []}, {}
    for _ in range(options.repeats):
        for name, update, subject in (("padded", padded_update, model), ("sapwood", sapwood_update, learner)):
            model.zero_grad()
            began = time.process_time()
            loss = update(subject, data, options.decoding)
            seconds[name].append(time.process_time() - began)
            results[name] = loss, [p.grad for p in model.parameters()]
    (want, plain), (got, fast) = results.values()
    difference = sum((a - b).square().sum() for a, b in zip(fast, plain, strict=True))
    error = float(difference / sum(b.square().sum() for b in plain)) ** 0.5
    live = len(sw.Rollouts.from_trajectories(data, action_dim=ACTION_DIM, decoding=options.decoding, temperature=1))
    padded, ours = (min(times) for times in seconds.values())
    print(f"{options.decoding}: {live} of {options.episodes * options.calls} calls come before their episode's end")
    print(f"padded {padded:.1f} s, sapwood {ours:.1f} s: {padded / ours:.2f}x on {torch.get_num_threads()} threads")
    print(f"loss {got:.6f} against {want:.6f}; the gradient differs by {error:.1e}")
    if not error <= 1e-4:
        raise SystemExit("The gradients do not agree.")


if __name__ == "__main__":
    main()
