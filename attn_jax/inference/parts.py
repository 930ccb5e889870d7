"""What of a text goes through the model apart: its sentences, or stretches of a long document."""

import re
from collections.abc import Iterator

from attn_jax.data.examples import placeholders
from attn_jax.data.tokenizers.sentences import join_sentences, split_sentences
from attn_jax.inference.generation import Request
from attn_jax.inference.predictor import Predictor

# What tells a model which language to write, and so must come before each sentence.
_INSTRUCTION = re.compile(r"\s*(?:(?:>>\S+?<<|translate \w+ to \w+:|summarize:)\s*)*")
_CLOSING_TAGS = re.compile(r"((?:</[\w:.-]+>)+)\s*(.*)", re.DOTALL)
_SLACK = 8  # tokens, since a text may have a few more than its sentences have alone


def parts_of(predictor: Predictor, text: str, request: Request) -> list[str]:
    """A blank text has no part."""
    if not text.strip():
        return []
    instruction, body = without_instruction(text)
    found = [body]
    if request.split_in is not None:
        found = split_sentences(body, request.split_in)
        whole = placeholders.found_in(body) if request.placeholders else []
        if whole and whole != [p for s in found for p in placeholders.found_in(s)]:
            return [text]  # a full stop inside a tag
        for place in range(len(found) - 1, 0, -1) if whole else ():
            if closing := _CLOSING_TAGS.match(found[place]):  # which end the sentence before
                found[place - 1 : place + 1] = found[place - 1] + closing[1], closing[2]
        found = list(filter(None, found))
    elif request.part_length:
        found = _stretches(predictor, request.prefix + instruction, body, request)
    return [instruction + each for each in found] if len(found) > 1 else [text]


def without_instruction(text: str) -> tuple[str, str]:
    found = _INSTRUCTION.match(text)
    assert found is not None
    return found[0].lstrip(), text[found.end() :]


def _stretches(predictor: Predictor, prefix: str, text: str, request: Request) -> list[str]:
    """Of whole sentences, and of about one length, so that none is a stub with a summary of its own."""
    tokenizer = predictor.tokenizer

    def size(text: str) -> int:
        return len(tokenizer.encode([text])[0])

    frame = len(tokenizer.translation_frame.around(request.tags.source))
    if size(prefix + text.strip()) + frame <= predictor.config.model.max_length:
        return [text]
    room = max(1, (request.part_length or 0) - frame - size(prefix) - _SLACK)

    def fitting(text: str) -> Iterator[tuple[str, int]]:
        if (tokens := size(f" {text}")) <= room or len(text) < 2:
            yield text, tokens
            return
        middle = max(text.rfind(" ", len(text) // 4, len(text) // 2), 0) or len(text) // 2
        yield from fitting(text[:middle].strip())
        yield from fitting(text[middle:].strip())

    sentences = split_sentences(text, predictor.config.data.directions[0][0] or "en")
    units = [unit for sentence in sentences for unit in fitting(sentence)]
    left, stretches, filled = sum(tokens for _, tokens in units), list[list[str]](), room
    for unit, tokens in units:
        # Even shares of what was left when this stretch began.
        due = (left + filled) / -(-(left + filled) // room)
        if not stretches or filled + tokens > room or filled >= due:
            stretches.append([])
            filled = 0
        stretches[-1].append(unit)
        filled, left = filled + tokens, left - tokens
    return list(map(join_sentences, stretches))
