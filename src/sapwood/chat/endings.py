"""Which tokens end a turn. A base model's settings often lack those that its chat template closes turns with."""

import os
import re
from collections.abc import Collection
from typing import Any

from sapwood.chat import trial
from sapwood.chat.messages import Messages
from sapwood.chat.template import Template, Unwritable


class Endings:
    """The tokens in `declared`, which the model's settings name, and those that the template adds to them."""

    def __init__(self, template: Template, tokenizer: Any, declared: Collection[int]) -> None:
        self._template = template
        self._added = {text: token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
        declared = {*declared, tokenizer.eos_token_id}
        #: The id of each, by its text.
        self.ids: dict[str, int] = {text: token for text, token in self._added.items() if token in declared}
        #: For a template such as GLM's, whose turns end only where the next begins: the first token of that.
        self.after_answer: str | None = None
        self.after_call: str | None = None
        if template.source:
            self._add_end_of_answer()
            self._add_end_of_call()

    def cut(self, text: str) -> tuple[str, str]:
        """The text before its first end token, and that token, or "" if there is none."""
        found = _first_of(self.ids, text)
        return (text, "") if found is None else (text[: found.start()], found.group())

    def without_end(self, text: str) -> str:
        """A written reply without the end token that some data sets give it."""
        kept, end = self.cut(text)
        if end and text[len(kept) + len(end) :].strip():
            self.check_absent(text)
        return kept

    def check_absent(self, text: str) -> None:
        if end := self.cut(text)[1]:
            raise Unwritable(f"the reply holds the end token {end!r}, where sampling would stop. Take it out.")

    def _add_end_of_answer(self) -> None:
        last = self._after(trial.REPLY, [trial.ASK, trial.ANSWER])
        earlier = self._after(trial.REPLY, [trial.ASK, trial.ANSWER, trial.ASK]).partition(trial.QUESTION)[0]
        if not last.strip():
            self.after_answer = self._add_first(earlier)
            return
        # A few templates open the next turn whether they are asked to or not.
        after_question = self._after(trial.QUESTION, [trial.ASK])
        always_opens = after_question == self._after(trial.QUESTION, [trial.ASK], opened=True)
        # Phi ends each turn with one token, and a conversation with one more. gpt-oss ends the last with another.
        marks = self._marks(os.path.commonprefix([last, earlier])) or self._marks(last)  # noqa: RUF071
        if marks and not any(mark in self.ids for mark in marks):
            self._add(marks[0] if always_opens else marks[-1])

    def _add_end_of_call(self) -> None:
        if not self._template.writes_calls:
            return
        one, two = (self._after(trial.ARGUMENT, [trial.ASK, trial.calling(times)], tools=True) for times in (1, 2))
        if self.after_answer is not None:
            answered = self._after(trial.ARGUMENT, [trial.ASK, trial.calling(), trial.TOOL_ANSWER], tools=True)
            self.after_call = self._add_first(answered.removeprefix(one).partition(trial.RESULT)[0])
        elif not self.cut(two or one)[1] and (marks := self._marks(two or one)) and marks.count(marks[-1]) == 1:
            self._add(marks[-1])

    def _after(self, text: str, messages: Messages, *, opened: bool = False, tools: bool = False) -> str:
        return self._template.try_to_render(messages, [trial.TOOL] if tools else [], opened=opened).partition(text)[2]

    def _marks(self, text: str) -> list[str]:
        """The added tokens in it, in order."""
        marks = []
        while found := _first_of(self._added, text):
            marks.append(found.group())
            text = text[found.end() :]
        return marks

    def _add_first(self, text: str) -> str | None:
        marks = self._marks(text)
        if not (marks and text.lstrip().startswith(marks[0])):
            return None
        self._add(marks[0])
        return marks[0]

    def _add(self, mark: str) -> None:
        self.ids[mark] = self._added[mark]


def _first_of(marks: Collection[str], text: str) -> re.Match[str] | None:
    present = sorted((mark for mark in marks if mark in text), key=len, reverse=True)
    return re.search("|".join(map(re.escape, present)), text) if present else None
