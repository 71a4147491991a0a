"""The sampler that a run's settings name, and how the ranks use it together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sapwood.config.project import Project
from sapwood.distributed import all_gather
from sapwood.learner import Learner
from sapwood.rollouts import Rollouts
from sapwood.sampling.background import BuiltinSampler
from sapwood.sampling.protocol import Sampler


class RunSampler:
    """Keeps a `Sampler` up to date, and holds the collective calls that sampling needs, so that episodes make none."""

    def __init__(self, name: Any, project: Project) -> None:
        self._is_built_in = not name
        sampler = project.load(name or BuiltinSampler, "sampling.sampler")
        if isinstance(sampler, type):
            sampler = sampler()
        if not isinstance(sampler, Sampler):
            raise ValueError(
                f"`sampling.sampler` must have the methods `sample` and `update_weights`; {sampler!r} lacks one."
            )
        self._sampler: Any = sampler
        self._policy_version: int | None = None

    def update_weights(self, learner: Learner, steps_done: int) -> None:
        if self._policy_version != steps_done:
            self._sampler.update_weights(learner)
            self._policy_version = steps_done

    @contextmanager
    def sampling(self, learner: Learner) -> Iterator[Callable[..., Rollouts]]:
        """Gives a `sample` that each rank may call as often as it likes. Every rank must enter."""
        if self._is_built_in:
            with self._sampler.collecting():
                yield self._sampler.sample
            return
        # A user's sampler is promised that every rank makes every call, so it may hold collective calls itself.
        try:
            yield self._announce_and_sample
        except Exception:
            self._follow_other_ranks()
            raise
        if (error := self._follow_other_ranks()) is not None:
            raise error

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
