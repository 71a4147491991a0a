"""The sampler that a run's settings name, and how the ranks use it together."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sapwood.agents.requests import BatchedRequests, ConcurrentRequests, Requests
from sapwood.config.project import Project
from sapwood.config.schema import Sampling
from sapwood.distributed import all_gather, world_size
from sapwood.learner import Learner
from sapwood.rollouts import Rollouts
from sapwood.sampling import VLLM, BuiltinSampler
from sapwood.sampling.protocol import ConcurrentSampler, Sampler


def build_sampler(settings: Sampling, project: Project, max_prompt_tokens: int | None = None) -> Sampler:
    """The sampler that the `[sampling]` section names."""
    if not settings.sampler:
        return BuiltinSampler(copy_weights=settings.lag > 0)
    if settings.sampler == "vllm":
        return _build_vllm(settings, project, max_prompt_tokens)
    sampler = project.load(settings.sampler, "sampling.sampler")
    if isinstance(sampler, type):
        sampler = sampler()
    if not isinstance(sampler, Sampler):
        raise ValueError(
            f"`sampling.sampler` must have the methods `sample` and `update_weights`; {sampler!r} lacks one."
        )
    return sampler


def _build_vllm(settings: Sampling, project: Project, max_prompt_tokens: int | None) -> VLLM:
    arguments = dict(settings.vllm)
    if len(Path(arguments["command"]).parts) > 1:  # a bare name is looked for on the PATH
        arguments["command"] = project.path(arguments["command"], "sampling.vllm.command").absolute()
    if arguments["folder"] is not None:
        arguments["folder"] = project.folder / Path(arguments["folder"]).expanduser()
    if settings.routed_experts and not arguments["url"]:
        arguments["args"] = [*arguments["args"], "--enable-return-routed-experts"]
    return VLLM(**arguments, context=(max_prompt_tokens or 1) + settings.max_new_tokens, lag=settings.lag)


class RunSampler:
    """Keeps a `Sampler` up to date, and holds the collective calls that sampling needs, so that episodes make none.

    If it `lags`, it also samples while the learner steps.
    """

    def __init__(self, sampler: Sampler, lags: bool = False) -> None:
        self._sampler = sampler
        self._concurrent = sampler if isinstance(sampler, ConcurrentSampler) else None
        self._lags = lags
        if lags and self._concurrent is None and world_size() > 1:
            raise ValueError(
                "Under torchrun, `sampling.lag` needs a sampler with `submit`, such as vLLM. One with only `sample` "
                "may make collective calls, which cannot run beside those of an update."
            )
        self._policy_version = -1
        self._one_call_at_a_time = threading.Lock()  # for a sampler that knows nothing of threads
        self._until_closed = ExitStack()
        self._is_collecting = False
        if self._concurrent is not None:
            self._until_closed.callback(self._concurrent.close)

    def update_weights(self, learner: Learner, steps_done: int) -> None:
        """Every rank must call it."""
        if self._policy_version != steps_done:
            with self._one_call_at_a_time:
                self._sampler.update_weights(learner)
                self._policy_version = steps_done

    @property
    def context(self) -> int | None:
        """The most tokens in a row, if the sampler has a limit of its own. It needs `update_weights` first."""
        return self._sampler.context if isinstance(self._sampler, VLLM) else None

    def keep_collecting(self) -> None:
        """From now on `requests` may be used at any time, and on any thread. Every rank must call it."""
        if self._concurrent is not None and not self._is_collecting:
            self._until_closed.enter_context(self._concurrent.collecting())
        self._is_collecting = True

    def requests(self) -> Requests:
        """For one batch of episodes."""
        if self._concurrent is not None:
            return ConcurrentRequests(self._concurrent.submit, lambda: self._policy_version, self.context)
        sample = self._sample_in_turn if self._lags else self._announce_and_sample
        return BatchedRequests(sample, lambda: self._policy_version)

    def close(self) -> None:
        self._until_closed.close()

    @contextmanager
    def sampling(self) -> Iterator[Requests]:
        """Gives `requests`, of which each rank may make as many as it likes. Every rank must enter."""
        if self._is_collecting:
            yield self.requests()
            return
        if self._concurrent is not None:
            with self._concurrent.collecting():
                yield self.requests()
            return
        # A user's sampler is promised that every rank makes every call, so it may hold collective calls itself.
        try:
            yield self.requests()
        except Exception:
            self._follow_other_ranks()
            raise
        if (error := self._follow_other_ranks()) is not None:
            raise error

    def _sample_in_turn(self, prompts: Sequence[Sequence[int]], **settings: Any) -> Rollouts:
        with self._one_call_at_a_time:
            return self._sampler.sample(prompts, **settings)

    def _announce_and_sample(self, prompts: Sequence[Sequence[int]], **settings: Any) -> Rollouts:
        all_gather(settings | {"media": None})
        return self._sampler.sample(prompts, **settings)

    def _follow_other_ranks(self) -> Exception | None:
        """Joins their calls, with no prompts, until all have finished. Returns the first error of those calls."""
        first_error = None
        while calls := _announced_calls():
            try:
                self._sampler.sample([], **calls[0])
            except Exception as error:  # leaving now would strand the others at their next announcement
                first_error = first_error or error
        return first_error


def _announced_calls() -> list[dict[str, Any]]:
    """The settings of each rank that is about to sample, as seen by one that has finished."""
    announcements: list[dict[str, Any] | None] = all_gather(None)
    return [settings for settings in announcements if settings is not None]
