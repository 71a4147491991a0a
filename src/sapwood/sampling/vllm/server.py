"""A running server, and the settings that it reports."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from sapwood.distributed import all_gather, rank, together
from sapwood.sampling.vllm.connection import Connection, ServerError

T = TypeVar("T")

TOKENS_ROUTE = "/inference/v1/generate"
_BAD_REQUEST, _NOT_FOUND = 400, 404


@dataclass(frozen=True)
class Server:
    connection: Connection
    #: The folder or hub name that it was started from, and the name that it serves that under.
    model: str
    served_name: str
    dtype: torch.dtype
    #: The most tokens in a prompt and its response.
    context: int
    max_samples: int
    max_log_probs: int
    has_tokenizer: bool
    has_tokens_route: bool
    can_sleep: bool
    #: On a CPU, a request with a seed kills the server if its prompt is computed in several chunks.
    takes_seeds: bool
    #: The largest rank of an adapter that it would load, or 0.
    adapter_rank: int
    #: What carries streamed weights to it, such as `nccl`.
    channel: str | None

    @classmethod
    def read(cls, connection: Connection) -> Server:
        """Refuses a server whose log-probs are not those of the distribution that it draws from."""
        try:
            info = connection.get("/server_info?config_format=json")
        except ServerError as error:
            if error.status != _NOT_FOUND:
                raise
            info = None
        if not info:
            raise connection.error("tells no settings and takes no weights. Set VLLM_SERVER_DEV_MODE=1 for it.")
        config = info["vllm_config"]
        model, lora = config["model_config"], config["lora_config"]
        scheduler, is_on_cpu = config["scheduler_config"], config["device_config"]["device"] == "cpu"
        _check_log_probs(connection.url, model)
        loads_adapters = lora and not lora["target_modules"] and info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
        return cls(
            connection,
            model=model["model"],
            served_name=model["served_model_name"],
            dtype=getattr(torch, model["dtype"].removeprefix("torch.")),
            context=model["max_model_len"],
            max_samples=scheduler["max_num_seqs"],
            max_log_probs=model["max_logprobs"],
            has_tokenizer=not model["skip_tokenizer_init"],
            has_tokens_route=_has_tokens_route(connection),
            can_sleep=model["enable_sleep_mode"] or is_on_cpu,
            takes_seeds=not (is_on_cpu and scheduler["enable_chunked_prefill"]),
            adapter_rank=lora["max_lora_rank"] if loads_adapters else 0,
            channel=(config["weight_transfer_config"] or {}).get("backend"),
        )

    def refusal(self, why: str) -> ValueError:
        return ValueError(f"The vLLM server at {self.connection.url} {why}")


def _check_log_probs(url: str, model: dict[str, Any]) -> None:
    if model["logprobs_mode"] != "processed_logprobs":
        raise ValueError(
            f"The vLLM server at {url} gives `{model['logprobs_mode']}`, which are not the log-probs of the "
            "distribution that it draws from. Start it with --logprobs-mode processed_logprobs."
        )
    if model.get("return_sampling_mask"):
        raise ValueError(
            f"The vLLM server at {url} was started with --return-sampling-mask, and so takes only requests with top-k. "
            "Start it without that: sapwood reads the masks from the log-probs."
        )


def _has_tokens_route(connection: Connection) -> bool:
    """No setting tells. Only a route that is turned on complains of an empty request."""
    try:
        connection.post(TOKENS_ROUTE, {})
    except ServerError as error:
        if error.status is None:
            raise
        return error.status == _BAD_REQUEST
    return False


def post_to_all(servers: Sequence[Server], route: str, body: Any = None) -> None:
    """Every rank calls it, and the first one posts."""
    on_first_rank(lambda: at_once(partial(server.connection.post, route, body) for server in servers))


def on_first_rank(action: Callable[[], T]) -> T:
    """Every rank calls it, and gets the first rank's result or error."""
    with together():
        result = action() if rank() == 0 else None
    return all_gather(result)[0]  # type: ignore[return-value]


def at_once(actions: Iterable[Callable[[], object]]) -> None:
    """Runs each in a thread. The first error is raised without waiting for the rest, which may never end."""
    outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run(action: Callable[[], object]) -> None:
        try:
            action()
            outcomes.put(None)
        except Exception as error:
            outcomes.put(error)

    threads = [threading.Thread(target=run, args=(action,), daemon=True) for action in actions]
    for thread in threads:
        thread.start()
    for _ in threads:
        if (error := outcomes.get()) is not None:
            raise error
