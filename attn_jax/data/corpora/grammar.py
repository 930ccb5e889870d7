"""Generated English-German pairs, from a small grammar with gender, case and word order."""

import functools
import random
from typing import NamedTuple

from attn_jax.data.files.splits import MissingSplit, Split, spellings
from attn_jax.errors import UserError

NOMINATIVE, ACCUSATIVE, DATIVE = range(3)
SIZES = {"test": 200, "val": 200, "train": 20_000}


def _words(text: str) -> list[list[str]]:
    return [entry.strip().split("/") for entry in text.split(",")]


# Masculine, feminine and neuter nouns. Weak nouns, which change with their case, are left out.
_BEINGS = [
    _words("dog/Hund, man/Mann, teacher/Lehrer, bird/Vogel, king/König"),
    _words("cat/Katze, woman/Frau, mouse/Maus, cow/Kuh, queen/Königin"),
    _words("child/Kind, horse/Pferd, girl/Mädchen, sheep/Schaf"),
]
_THINGS = [
    _words("ball/Ball, hat/Hut, key/Schlüssel, letter/Brief"),
    _words("flower/Blume, bag/Tasche, lamp/Lampe, bottle/Flasche"),
    _words("book/Buch, picture/Bild, gift/Geschenk, bicycle/Fahrrad"),
]
_ADJECTIVES = _words("small/klein, big/groß, old/alt, beautiful/schön, white/weiß, brown/braun")
_ADVERBS = _words("today/heute, now/jetzt, tomorrow/morgen")
_CONJUNCTIONS = _words("because/weil, although/obwohl, while/während, if/wenn")
# Verbs, by the cases of their objects.
_VERBS = {
    (): _words("sleeps/schläft, sings/singt, laughs/lacht, waits/wartet"),
    (ACCUSATIVE,): _words("sees/sieht, finds/findet, paints/malt, needs/braucht"),
    (DATIVE,): _words("helps/hilft, follows/folgt, thanks/dankt"),
    (DATIVE, ACCUSATIVE): _words("gives/gibt, shows/zeigt, brings/bringt"),
}
# For each case and gender: the article, and the ending of an adjective after it.
_ARTICLES = {
    "the": [
        _words("der/e, die/e, das/e"),
        _words("den/en, die/e, das/e"),
        _words("dem/en, der/en, dem/en"),
    ],
    "a": [
        _words("ein/er, eine/e, ein/es"),
        _words("einen/en, eine/e, ein/es"),
        _words("einem/en, einer/en, einem/en"),
    ],
}


class _Phrase(NamedTuple):
    english: str
    german: str


def open_split(split: str, source: str, target: str) -> Split:
    """No pair is in two splits."""
    if {source, target} != {"en", "de"}:
        raise UserError(f"The generated corpus has en and de, not {source} and {target}.")
    name = next((name for name in spellings(split) if name in SIZES), None)
    if name is None:
        raise MissingSplit(f"The generated corpus has {', '.join(SIZES)}, and no split {split}.")
    pairs = [tuple(pair if source == "en" else pair[::-1]) for pair in _corpus()[name]]
    return Split(f"the generated corpus ({name})", lambda: iter(pairs), settings=pairs)


@functools.cache
def _corpus() -> dict[str, list[_Phrase]]:
    rng, distinct = random.Random(0), dict[_Phrase, None]()
    while len(distinct) < sum(SIZES.values()):
        distinct[_sentence(rng)] = None
    pairs = iter(distinct)
    return {name: [next(pairs) for _ in range(size)] for name, size in SIZES.items()}


def _sentence(rng: random.Random) -> _Phrase:
    subject, verb, objects = _clause(rng)
    english = [subject.english, verb.english, objects.english]
    german = [subject.german, verb.german, objects.german]
    if rng.random() < 0.3:  # the verb stays second, so the subject moves behind it
        adverb = _Phrase(*rng.choice(_ADVERBS))
        english.insert(0, adverb.english)
        german = [adverb.german, verb.german, subject.german, objects.german]
    if rng.random() < 0.5:  # in a subordinate clause the verb comes last
        conjunction = _Phrase(*rng.choice(_CONJUNCTIONS))
        subject, verb, objects = _clause(rng)
        english += [conjunction.english, subject.english, verb.english, objects.english]
        german += [",", conjunction.german, subject.german, objects.german, verb.german]
    texts = (" ".join(filter(None, words)).replace(" ,", ",") for words in (english, german))
    return _Phrase(*(f"{text[0].upper()}{text[1:]}." for text in texts))


def _clause(rng: random.Random) -> tuple[_Phrase, _Phrase, _Phrase]:
    cases = rng.choice(list(_VERBS))
    objects = [_noun_phrase(rng, case) for case in cases]
    joined = _Phrase(" ".join(o.english for o in objects), " ".join(o.german for o in objects))
    return _noun_phrase(rng, NOMINATIVE), _Phrase(*rng.choice(_VERBS[cases])), joined


def _noun_phrase(rng: random.Random, case: int) -> _Phrase:
    gender, determiner = rng.randrange(3), rng.choice(list(_ARTICLES))
    nouns = _BEINGS[gender] + (_THINGS[gender] if case == ACCUSATIVE else [])
    english, german = rng.choice(nouns)
    article, ending = _ARTICLES[determiner][case][gender]
    if rng.random() < 0.4:
        adjective = _Phrase(*rng.choice(_ADJECTIVES))
        english, german = f"{adjective.english} {english}", f"{adjective.german}{ending} {german}"
    if determiner == "a" and english[0] in "aeiou":
        determiner = "an"
    return _Phrase(f"{determiner} {english}", f"{article} {german}")
