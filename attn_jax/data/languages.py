"""What the columns of a table of sentence pairs are called."""

import re

# The longer code, the name in English, and the name in the language itself.
_NAMES = {
    "ar": ("ara", "Arabic", "العربية"),
    "cs": ("ces", "Czech", "Čeština"),
    "da": ("dan", "Danish", "Dansk"),
    "de": ("deu", "German", "Deutsch"),
    "el": ("ell", "Greek", "Ελληνικά"),
    "en": ("eng", "English"),
    "es": ("spa", "Spanish", "Español"),
    "fi": ("fin", "Finnish", "Suomi"),
    "fr": ("fra", "French", "Français"),
    "he": ("heb", "Hebrew", "עברית"),
    "hi": ("hin", "Hindi", "हिन्दी"),
    "hu": ("hun", "Hungarian", "Magyar"),
    "id": ("ind", "Indonesian", "Bahasa Indonesia"),
    "it": ("ita", "Italian", "Italiano"),
    "ja": ("jpn", "Japanese", "日本語"),
    "ko": ("kor", "Korean", "한국어"),
    "nl": ("nld", "Dutch", "Nederlands"),
    "no": ("nor", "Norwegian", "Norsk"),
    "pl": ("pol", "Polish", "Polski"),
    "pt": ("por", "Portuguese", "Português"),
    "ro": ("ron", "Romanian", "Română"),
    "ru": ("rus", "Russian", "Русский"),
    "sv": ("swe", "Swedish", "Svenska"),
    "th": ("tha", "Thai", "ไทย"),
    "tr": ("tur", "Turkish", "Türkçe"),
    "uk": ("ukr", "Ukrainian", "Українська"),
    "vi": ("vie", "Vietnamese", "Tiếng Việt"),
    "zh": ("zho", "Chinese", "中文"),
}
_CODES = {name.casefold(): code for code, names in _NAMES.items() for name in (code, *names)}
# Of those languages that are not usually written in Latin letters.
_SCRIPTS = {"ar": "Arab", "el": "Grek", "he": "Hebr", "hi": "Deva", "ja": "Jpan", "ko": "Hang"}
_SCRIPTS |= {"ru": "Cyrl", "th": "Thai", "uk": "Cyrl", "zh": "Hans"}
_CHINESE = {"CN": "Hans", "SG": "Hans", "TW": "Hant", "HK": "Hant", "MO": "Hant"}
_SOURCES, _TARGETS = ("source", "src", "input"), ("target", "tgt", "trg", "reference", "output")
_FORMS = ("{}", "{} text", "text {}", "{} sentence", "sentence {}")


def language_of(name: str) -> str | None:
    """The short code, if this is a language that we know.

    >>> [language_of(name) for name in ("Deutsch", "eng", "pt-BR", "zho_Hans", "dog")]
    ['de', 'en', 'pt', 'zh', None]
    """
    return _CODES.get(re.sub(r"[-_]\w{2,4}$", "", name.strip()).casefold())


def may_mean(name: str, code: str) -> bool:
    """Whether a user's name for a language fits a model's code, in any script or region that it gives.

    >>> [may_mean(name, "zho_Hans") for name in ("Chinese", "zh-Hans", "zh-CN", "zh-Hant", "ja")]
    [True, True, True, False, False]
    """
    if (language := language_of(name)) is None or language != language_of(code):
        return False
    (script, region), (its_script, its_region) = (_subtags(each, language) for each in (name, code))
    if script:
        return script == (its_script or _SCRIPTS.get(language, "Latn"))
    return not region or its_region in (None, region)


def _subtags(name: str, language: str) -> tuple[str | None, str | None]:
    """Its script and its region."""
    tag = found[1] if (found := re.search(r"[-_](\w{2,4})$", name.strip())) else ""
    if len(tag) == 4:
        return tag.title(), None
    return _CHINESE.get(tag.upper()) if language == "zh" else None, tag.upper() or None


def column_names(language: str, *, target: bool) -> list[str]:
    """The names that one side's column may have, the surest first."""
    code = language_of(language) or language
    words = (language, code, *_NAMES.get(code, ()), *(_TARGETS if target else _SOURCES))
    return [form.format(word) for word in words for form in _FORMS]


def loose_names(target: bool) -> list[str]:
    """Names that make a row a header only if the other side's column is named too."""
    words = ("translation", "translated") if target else ("original",)
    return [form.format(word) for word in words for form in _FORMS]
