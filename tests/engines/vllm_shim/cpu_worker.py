"""The compiled operations that vLLM's wheel has only for GPUs, in plain torch: `--worker-cls cpu_worker.Worker`.

Attention and the draw are computed here. The server, the scheduler, the prefix cache, the models, the log-probs, the
loaders and LoRA stay vLLM's own. A layer's cache is [blocks, heads, block size, width].
"""

from itertools import pairwise

import gloo_transfer  # noqa: F401  (importing it registers the backend in the worker's process)
import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # noqa: F401


def find_slots(request_starts, positions, block_table, slots, block_size):
    """Fills `slots` with each token's place in the cache."""
    for blocks, (start, end) in zip(block_table, pairwise(request_starts.tolist()), strict=False):
        own = positions[start:end]
        slots[start:end] = blocks[own // block_size] * block_size + own % block_size


def write_cache(keys, values, key_cache, value_cache, slots, *unused):
    count, block_size = min(len(slots), len(keys)), key_cache.shape[2]
    blocks, offsets = slots[:count] // block_size, slots[:count] % block_size
    key_cache[blocks, :, offsets] = keys[:count]
    value_cache[blocks, :, offsets] = values[:count]


def read_cache(cache, blocks, length):
    """[heads, length, width]"""
    positions, block_size = torch.arange(length), cache.shape[2]
    return cache[blocks[positions // block_size].long(), :, positions % block_size].transpose(0, 1)


def attend(queries, key_cache, value_cache, output, request_starts, lengths, scale, *options):
    is_causal, alibi, window, block_table, soft_cap, _, sinks, *_ = options
    if not is_causal or alibi is not None or window != -1 or soft_cap or sinks is not None:
        raise NotImplementedError("This stand-in has only plain causal attention.")
    for request, (start, end) in enumerate(pairwise(request_starts.tolist())):
        length = int(lengths[request])
        keys, values = (read_cache(cache, block_table[request], length) for cache in (key_cache, value_cache))
        is_seen = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        own = queries[start:end].transpose(0, 1)
        attended = scaled_dot_product_attention(own, keys, values, is_seen, scale=scale, enable_gqa=True)
        output[start:end] = attended.transpose(0, 1)


def draw(logits, seeds):
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    rows = zip(logits.softmax(-1), generators, strict=True)
    return torch.cat([torch.multinomial(probs, 1, generator=generator) for probs, generator in rows])


def do_nothing(*arguments):
    pass


operations = torch.ops._C
operations.init_cpu_memory_env = do_nothing
operations.get_scheduler_metadata = do_nothing
operations.compute_slot_mapping_kernel_impl = find_slots
operations.cpu_attn_reshape_and_cache = write_cache
operations.cpu_attention_with_kv_cache = attend
operations.greedy_argmax = lambda logits: logits.argmax(-1)
operations.fused_gumbel_argmax = draw
