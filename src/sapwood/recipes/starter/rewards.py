import re


def first_word(completions: list, answer: list[str], **columns: list) -> list[float]:
    """1 if the reply begins with the answer.

    A reward also gets `prompts`, `completion_ids` and every other column of the data, each as a list with one item
    for each completion. As the prompts are chat messages, so is each completion.
    """
    words = [re.match(r"\W*(\w*)", completion[0]["content"]) for completion in completions]
    return [float(word is not None and word[1] == right) for word, right in zip(words, answer, strict=True)]
