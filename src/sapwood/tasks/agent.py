"""Training a user's own agent."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sapwood.agents.programs import Agent, AgentCollector
from sapwood.config import Config
from sapwood.data.examples import Example, columns_of
from sapwood.distributed import all_gather
from sapwood.learner import Learner
from sapwood.policies import Policy
from sapwood.tasks.prompts import Prepared, Prompts
from sapwood.tasks.text import context_length

# Enough that an agent which fails only now and then is not taken for a broken one.
_REHEARSED_EXAMPLES = 8


class AgentTask(Prompts):
    """The agent writes its own prompts, so its examples may have any columns."""

    honours = Prompts.honours | {"agent.function"}

    def __init__(self, config: Config, folder: Path) -> None:
        its_own = {
            "data.system": config.data.system,
            "data.prefill": config.data.prefill,
            "environment.function": config.environment.function,
            "environment.tools": config.environment.tools,
        }
        for key in (key for key, value in its_own.items() if value):
            raise ValueError(f"`{key}` cannot go with `agent.function`, which writes all of its own messages.")
        settings = config.agent
        function = config.project.load(settings.function, "agent.function")
        self._agent = Agent(function, settings.concurrency, settings.timeout)
        self._servers = ExitStack()
        super().__init__(config, folder)

    def rehearse(self, learner: Learner) -> None:
        """A server's context is held against each request, as there are no prompts to check before."""
        prepared = self._prepared(learner.policy)
        examples = prepared.train or prepared.held_out
        spread = examples[:: max(1, len(examples) // _REHEARSED_EXAMPLES)][:_REHEARSED_EXAMPLES]
        groups = self._try_out(learner, spread, n=1)
        problem = self.warnings.get("agent/failed") or self.warnings.get("agent/timed_out") or ""
        has_reward = any(row["reward"] is not None for rows in groups for row in rows)
        has_rows, has_rewards, problems = zip(*all_gather((any(groups), has_reward, problem)), strict=True)
        if not any(has_rows):
            raise ValueError(f"`agent.function` failed on all {len(spread)} examples of a trial. {max(problems)}")
        if not (any(has_rewards) or self.scorer.functions or self.config.teacher.model is not None):
            raise ValueError(
                f"`agent.function` returned no reward for any of the {len(spread)} examples of a trial. Return a "
                "finite number, or name a function in `reward.functions`."
            )

    def close(self) -> None:
        with self._servers:
            super().close()

    @property
    def _has_rewards(self) -> bool:
        return True

    def _prompt_of(self, example: Example) -> Any:
        return example.values.get(self.config.data.prompt) or example.values

    def _check_columns(self, examples: list[Example]) -> None:
        self._agent.check(columns_of(examples))

    def _prepare(self, policy: Policy) -> Prepared:
        config = self.config
        name = config.model if isinstance(config.model, str) else "policy"
        collector = AgentCollector(
            self.encoder_for(policy), self._agent, self.scorer, config.sampling, context_length(policy), name
        )
        self._servers.callback(collector.close)
        return Prepared(collector, self.train, self.held_out)
