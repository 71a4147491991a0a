"""How episodes ask a sampler for their turns."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from typing import Any

from sapwood.chat.encoding import Encoder, Prompt
from sapwood.config.schema import Sampling
from sapwood.rollouts import Rollouts
from sapwood.rollouts.sampling_mask import MAX_KEPT

_SAMPLED_COLUMNS = ("truncated", "rollout_log_probs", "sampling_mask")


@dataclass(frozen=True)
class TurnSettings:
    """How each turn is sampled. `stop` holds token ids and strings."""

    max_new_tokens: int
    temperature: float = 1.0
    stop: tuple[int | str, ...] = ()
    top_k: int = 0
    top_p: float = 1.0
    routed_experts: bool = False

    @classmethod
    def of(cls, settings: Sampling, encoder: Encoder) -> "TurnSettings":
        """From the `[sampling]` section."""
        if settings.top_k > MAX_KEPT:
            raise ValueError(f"`sampling.top_k` is {settings.top_k}, and the limit is {MAX_KEPT}.")
        stop = tuple(_stop(given, encoder) for given in settings.stop)
        top_k = max(settings.top_k, 0)
        return cls(settings.max_new_tokens, settings.temperature, stop, top_k, settings.top_p, settings.routed_experts)

    def greedy(self) -> "TurnSettings":
        return replace(self, temperature=0, top_k=0, top_p=1.0, routed_experts=False)

    @property
    def is_truncated(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    def keywords(self) -> dict[str, Any]:
        """For `sample`. A sampler need not know `top_k`, `top_p` and `routed_experts` unless they are set."""
        keywords = {"max_new_tokens": self.max_new_tokens, "temperature": self.temperature, "stop": list(self.stop)}
        if self.top_k:
            keywords["top_k"] = self.top_k
        if self.top_p < 1:
            keywords["top_p"] = self.top_p
        if self.routed_experts:
            keywords["routed_experts"] = True
        return keywords


def _stop(given: Any, encoder: Encoder) -> int | str:
    if type(given) is int:
        return given
    if not (isinstance(given, str) and given):
        raise ValueError(f"`sampling.stop` takes token ids and text that is not empty, not {given!r:.60}.")
    ids = encoder.tokens(given)
    return ids[0] if len(ids) == 1 else given


@dataclass(frozen=True)
class Request:
    """`n` turns after each of the prompts. `version` is the number of steps that the sampler's weights have taken."""

    prompts: Sequence[Prompt]
    n: int
    seed: int
    settings: TurnSettings
    version: int
    #: Gives the sampled rows, in order, each with its `policy_version`.
    future: Future[list[dict[str, Any]]] = field(default_factory=Future)

    def call(self, sampler: Callable[..., Any]) -> Any:
        media = [prompt.media for prompt in self.prompts]
        ids = [prompt.ids for prompt in self.prompts]
        return sampler(ids, n=self.n, seed=self.seed, media=media if any(media) else None, **self.settings.keywords())

    def checked(self, rows: Any) -> list[dict[str, Any]]:
        asked = [prompt.ids for prompt in self.prompts for _ in range(self.n)]
        if not isinstance(rows, Rollouts) or rows["prompt"] != asked or not rows.lengths.all():
            raise ValueError(
                f"`sampling.sampler` returned {rows!r:.80} for {len(self.prompts)} prompts. It must return Rollouts "
                f"with {self.n} rows a prompt, in order, each with the prompt as given and a response of some tokens."
            )
        if self.settings.is_truncated and not rows.has("sampling_mask").all():
            raise ValueError(
                "With `sampling.top_k` or `sampling.top_p`, the rows of `sampling.sampler` need a `sampling_mask`. "
                "Without it the learner would score them under the whole distribution."
            )
        if self.settings.routed_experts and not rows.has("routed_experts").all():
            raise ValueError("With `sampling.routed_experts`, the rows of `sampling.sampler` need `routed_experts`.")
        kept = rows.select(*(name for name in _SAMPLED_COLUMNS if name in rows.columns))
        # Routes stay arrays. As lists they would take about eight times the memory.
        pairs = zip(kept, rows.column("routed_experts"), strict=True)
        return [row | {"policy_version": self.version, "routed_experts": routes} for row, routes in pairs]


class Requests:
    """One batch of episodes' way to the sampler. `version` gives the number of steps that its weights have taken.

    `context` is the most tokens in a row, if the sampler has a limit of its own, as a server does.
    """

    #: Whether a request is sampled as soon as it is made, whatever the others do.
    is_concurrent: bool

    def __init__(self, version: Callable[[], int], context: int | None = None) -> None:
        self.context = context
        self._version = version
        self._abandoned = threading.Event()

    def submit(
        self, prompts: Sequence[Prompt], n: int, seed: int, settings: TurnSettings
    ) -> Future[list[dict[str, Any]]]:
        """The future of `n` sampled rows for each prompt. Any thread may ask, and cancelling withdraws the request."""
        request = Request(prompts, n, seed, settings, self._version())
        self._begin(request)
        return request.future

    def flush(self, waiting: Iterable[Future[Any]] | None = None) -> None:
        """Samples what is held back. With `waiting`, it does so in that order, and only if all of them are held."""

    def abandon(self) -> None:
        """From another thread: makes whoever drives the episodes give up."""
        self._abandoned.set()

    def check_wanted(self) -> None:
        if self._abandoned.is_set():
            raise CancelledError

    def _begin(self, request: Request) -> None:
        raise NotImplementedError


class ConcurrentRequests(Requests):
    """For a `ConcurrentSampler`, whose `submit` it takes."""

    is_concurrent = True

    def __init__(
        self,
        submit: Callable[..., Future[Rollouts]],
        version: Callable[[], int] = lambda: 0,
        context: int | None = None,
    ) -> None:
        super().__init__(version, context)
        self._submit = submit

    def _begin(self, request: Request) -> None:
        def answer(sampled: Future[Rollouts]) -> None:
            if request.future.cancelled() or not request.future.set_running_or_notify_cancel():
                return
            try:
                request.future.set_result(request.checked(sampled.result()))
            except BaseException as error:
                request.future.set_exception(error)

        sampled = request.call(self._submit)
        request.future.add_done_callback(lambda future: future.cancelled() and sampled.cancel())
        sampled.add_done_callback(answer)


class BatchedRequests(Requests):
    """For a sampler that has only `sample`. Requests are held back, so that one call can serve many."""

    is_concurrent = False

    def __init__(self, sample: Callable[..., Rollouts], version: Callable[[], int] = lambda: 0) -> None:
        super().__init__(version)
        self._sample = sample
        self._held: dict[Future[Any], Request] = {}

    def _begin(self, request: Request) -> None:
        self._held[request.future] = request

    def flush(self, waiting: Iterable[Future[Any]] | None = None) -> None:
        futures = list(self._held) if waiting is None else list(dict.fromkeys(waiting))
        if not all(future in self._held for future in futures):
            return
        alike: dict[tuple[int, TurnSettings], list[Request]] = {}
        for future in futures:
            request = self._held.pop(future)
            if future.set_running_or_notify_cancel():
                alike.setdefault((request.n, request.settings), []).append(request)
        for requests in alike.values():
            self._sample_together(requests)

    def _sample_together(self, requests: list[Request]) -> None:
        joint = replace(requests[0], prompts=[prompt for request in requests for prompt in request.prompts])
        try:
            rows = iter(joint.checked(joint.call(self._sample)))
        except Exception as error:
            for request in requests:
                request.future.set_exception(error)
            return
        for request in requests:
            request.future.set_result([next(rows) for _ in range(request.n * len(request.prompts))])
