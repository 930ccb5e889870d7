"""What the columns of a table of sentence pairs are called."""

# In English, and in the language itself.
NAMES = {
    "ar": ("Arabic", "العربية"),
    "cs": ("Czech", "Čeština"),
    "da": ("Danish", "Dansk"),
    "de": ("German", "Deutsch"),
    "el": ("Greek", "Ελληνικά"),
    "en": ("English",),
    "es": ("Spanish", "Español"),
    "fi": ("Finnish", "Suomi"),
    "fr": ("French", "Français"),
    "he": ("Hebrew", "עברית"),
    "hi": ("Hindi", "हिन्दी"),
    "hu": ("Hungarian", "Magyar"),
    "id": ("Indonesian", "Bahasa Indonesia"),
    "it": ("Italian", "Italiano"),
    "ja": ("Japanese", "日本語"),
    "ko": ("Korean", "한국어"),
    "nl": ("Dutch", "Nederlands"),
    "no": ("Norwegian", "Norsk"),
    "pl": ("Polish", "Polski"),
    "pt": ("Portuguese", "Português"),
    "ro": ("Romanian", "Română"),
    "ru": ("Russian", "Русский"),
    "sv": ("Swedish", "Svenska"),
    "th": ("Thai", "ไทย"),
    "tr": ("Turkish", "Türkçe"),
    "uk": ("Ukrainian", "Українська"),
    "vi": ("Vietnamese", "Tiếng Việt"),
    "zh": ("Chinese", "中文"),
}
_SOURCES, _TARGETS = ("source", "src", "input"), ("target", "tgt", "trg", "output", "reference")
_FORMS = ("{}", "{} text", "text {}", "{} sentence", "sentence {}")


def column_names(language: str, *, target: bool) -> list[str]:
    """The names that one side's column may have, the surest first."""
    words = (language, *NAMES.get(language.lower(), ()), *(_TARGETS if target else _SOURCES))
    return [form.format(word) for word in words for form in _FORMS]
