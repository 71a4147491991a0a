"""An episode of one turn or several, between the model and an environment."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

from sapwood.agents.driving import Job, result_of
from sapwood.agents.environments import Environment, Session
from sapwood.agents.episodes import Episode, Row, Stretch
from sapwood.chat.encoding import Encoder, Prompt
from sapwood.chat.messages import Messages, as_messages

#: Takes a turn's number and its prompt, and gives the sampled row.
SampleTurn = Callable[[int, Prompt], Job[Row]]

# How long a batch that has failed waits for each environment to close.
_CLOSING_SECONDS = 5


@dataclass(frozen=True)
class Opening:
    """What comes before an episode's first turn."""

    conversation: str | Messages
    prompt: Prompt


@dataclass(frozen=True)
class Turns:
    """Plays episodes. An episode's first prompt may have `first_limit` tokens, and a later one `limit`.

    An episode stays one row, with the environment's text masked, while the template shows its history as it was
    sampled. Where the template rewrites it, as many do with thoughts, a new row starts from what a server would show.
    """

    encoder: Encoder
    environment: Environment
    first_limit: int
    limit: int

    def play(self, episode: Episode, opening: Opening, sample: SampleTurn) -> Job[None]:
        """Fills `episode`. It ends when nothing answers, or its turns or the model's context run out."""
        session = Session(self.environment, episode)
        try:
            if observation := (yield from session.open()):
                conversation = _with_observation(opening.conversation, observation)
                opening = Opening(conversation, self.encoder.prompt(conversation, episode.example))
            if len(opening.prompt.ids) <= self.first_limit:
                yield from self._take_turns(episode, opening, session, sample)
            closing: Future[None] | None = session.close()
            if closing is not None:
                yield from result_of(closing)
        finally:
            if (closing := session.close()) is not None:  # only after an error, which says more than one of its own
                wait([closing], _CLOSING_SECONDS)

    def _take_turns(self, episode: Episode, opening: Opening, session: Session, sample: SampleTurn) -> Job[None]:
        history, prompt = opening.conversation, opening.prompt
        added: list[int] | None = None  # the tokens between the last turn and the next, unless a new row starts
        for turn in range(self.environment.max_turns):
            sampled = yield from sample(turn, prompt)
            if added is None:
                episode.stretches.append(stretch := Stretch(prompt, sampled))
            else:
                stretch.add_answer(added)
                stretch.add_turn(sampled)
            reply = {"role": "assistant", "content": self.encoder.text(sampled["response"])}
            episode.messages.append(reply)
            stretch.messages.append(reply)

            answer = yield from session.answer(as_messages(opening.conversation) + episode.messages)
            if not answer or turn + 1 == self.environment.max_turns:
                return
            if isinstance(history, str):
                text = "".join(message["content"] for message in answer)
                added = self.encoder.tokens(text + self.encoder.settings.prefill)
            else:
                before, history = history, [*self._with_reply(history, reply), *answer]
                added = self._added_tokens(episode, before, sampled["response"], history)
            prompt = self.encoder.prompt(history, episode.example) if added is None else stretch.followed_by(added)
            if len(prompt.ids) > self.limit:
                stretch.truncated = True
                return
            episode.messages += answer
            if added is not None:
                stretch.messages += answer

    def _with_reply(self, history: Messages, reply: dict[str, str]) -> Messages:
        """With the reply whole: what the data and the prefill began it with, and what the model wrote."""
        begun = ""
        if history[-1]["role"] == "assistant":
            *history, last = history
            content = last["content"]
            begun = content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
        return [*history, reply | {"content": begun + self.encoder.settings.prefill + reply["content"]}]

    def _added_tokens(
        self, episode: Episode, before: Messages, response: list[int], after: Messages
    ) -> list[int] | None:
        """What the template puts after the sampled `response`, or None if it no longer shows all that came before."""
        encoder = self.encoder
        seen, shown = (encoder.render(part, episode.example) + encoder.settings.prefill for part in (before, after))
        # A message has lost any special tokens that the model wrote, such as another end token than the template's.
        for written in (encoder.tokenizer.decode(response), encoder.text(response)):
            if shown.startswith(seen + written):
                ids = encoder.tokens(shown[len(seen + written) :])
                lost_its_end = ids[:1] == response[-1:] and not written.endswith(encoder.tokenizer.decode(ids[:1]))
                return ids[1:] if lost_its_end else ids
        return None


def _with_observation(conversation: str | Messages, observation: Messages) -> str | Messages:
    if isinstance(conversation, str):
        return "\n\n".join([conversation, *(message["content"] for message in observation)])
    *earlier, last = conversation
    first, *later = observation
    if not last["role"] == first["role"] == "user":
        return conversation + observation
    # Many templates refuse two messages in a row from the user.
    text = "\n\n" + first["content"]
    content = last["content"] + (text if isinstance(last["content"], str) else [{"type": "text", "text": text}])
    return [*earlier, last | {"content": content}, *later]
