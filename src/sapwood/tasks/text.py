"""What the tasks that read a user's text share: the tokenizer, and leaving out what is too long."""

from collections.abc import Callable, Sequence

from sapwood.data.tables import Example, digest
from sapwood.policies import Policy
from sapwood.tasks.base import Task

#: Held-out examples that go through the model together.
EVAL_CHUNK = 256


class TextTask(Task):
    def load_policy(self) -> Policy:
        policy, tokenizer = super().load_policy(), self.config.tokenizer
        if tokenizer is not None:
            from transformers import AutoTokenizer

            with self.config.project.model(tokenizer, "tokenizer") as found:
                policy.tokenizer = found if callable(found) else AutoTokenizer.from_pretrained(found)
        return policy

    def remember(self, key: str, examples: Sequence[Example]) -> None:
        self.identity[f"the content of {key}"] = f"{len(examples)} rows, digest {digest([e.values for e in examples])}"

    def fitting(self, examples: list[Example], fits: Callable[[Example], bool], limit: int, key: str) -> list[Example]:
        """The examples that are not too long. The others are counted in a warning, and never cut."""
        verdicts = [fits(example) for example in examples]
        if not all(verdicts):
            message = (
                f"{verdicts.count(False)} of {len(examples)} examples in `{key}` are too long, over {limit} tokens, "
                f"and are left out; the first is at {examples[verdicts.index(False)].where}. "
                "Shorten them, or raise `data.max_prompt_tokens` if the model's context has room."
            )
            if not any(verdicts):
                raise ValueError(message)
            self.warnings[f"too-long:{key}"] = message
        return [example for example, verdict in zip(examples, verdicts, strict=True) if verdict]
