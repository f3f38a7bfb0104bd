"""Recognition of the category names that denote a residence.

A name is split into the segments of a taxonomy path or tag, and each segment is compared as a whole. Substrings never
match, so `Steakhouse` and `Home Goods Store` are not residences.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from importlib.resources import files

_CACHED_NAME_COUNT = 16_384
_PATH_SEPARATOR = re.compile(r"[>|;,=:→»›\\]|\s[-–—]\s")  # noqa: RUF001
_ALTERNATIVE_SEPARATOR = re.compile(r"[/&+]|\b(?:or|and)\b")
_PARENTHESES = re.compile(r"\([^)]*\)")
_NON_WORD = re.compile(r"[\s_\-.'’\"()\[\]{}/&+!]+")  # noqa: RUF001
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_NON_RESIDENTIAL_KEYS = frozenset(("shop", "craft", "cuisine", "office", "tourism", "store", "shopping", "retail"))
"""OpenStreetMap keys and top-level categories under which a name such as `house` or `home` denotes a business."""


def _normalize_text(text: str) -> str:
    """Fold case, character width and diacritics."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return "".join(character for character in decomposed if not unicodedata.combining(character))


def _join_words(text: str) -> str:
    return _NON_WORD.sub("", text)


def _read_labels(section_name: str) -> frozenset[str]:
    """Return the normalized labels of one `[section_name]` of `residence_labels.txt`."""
    text = files(__package__).joinpath("residence_labels.txt").read_text(encoding="utf-8")
    section = text.split(f"\n[{section_name}]\n")[1].split("\n[")[0]
    lines = (line for line in section.splitlines() if line and not line.startswith("#"))
    return frozenset(_join_words(_normalize_text(label)) for line in lines for label in line.split(","))


_RESIDENCE_LABELS = _read_labels("labels")
_MODIFIERS = _read_labels("modifiers")


class PrivateCategories:
    """Matches the built-in residence labels and `additional_names`, ignoring case, diacritics and punctuation.

    >>> categories = PrivateCategories(["Clinic"])
    >>> categories.has_private_name(["building=detached"]), categories.has_private_name(["Health > clinic"])
    (True, True)
    >>> categories.has_private_name(["Steakhouse", "Furniture / Home Store"])
    False
    """

    def __init__(self, additional_names: Iterable[str] = ()) -> None:
        self._labels = (_RESIDENCE_LABELS | {_join_words(_normalize_text(name)) for name in additional_names}) - {""}
        self.is_private_name = lru_cache(_CACHED_NAME_COUNT)(self._classify_name)

    def has_private_name(self, names: Iterable[str]) -> bool:
        """Return whether any of `names` is a private category."""
        return any(map(self.is_private_name, names))

    def _classify_name(self, name: str) -> bool:
        if _join_words(_normalize_text(name)) in self._labels:
            return True
        text = _normalize_text(_CAMEL_CASE_BOUNDARY.sub(" ", name))
        segments = _PATH_SEPARATOR.split(text)
        if _join_words(segments[0]) in _NON_RESIDENTIAL_KEYS:
            return any(_join_words(segment) in self._labels - _RESIDENCE_LABELS for segment in segments)
        return any(map(self._is_private_segment, segments))

    def _is_private_segment(self, segment: str) -> bool:
        """Match `segment` as a whole, without its parentheses, by its last alternative, or after modifiers."""
        without_parentheses = _PARENTHESES.sub(" ", segment)
        # Only the last alternative is a noun in "Home & Garden" or "Home / Office Supplies".
        last_alternative = _ALTERNATIVE_SEPARATOR.split(without_parentheses)[-1]
        if any(_join_words(text) in self._labels for text in (segment, without_parentheses, last_alternative)):
            return True
        words = [_join_words(word) for word in without_parentheses.replace("_", " ").split()]
        while words and words[0] in _MODIFIERS:
            del words[0]
            if "".join(words) in _RESIDENCE_LABELS:
                return True
        return False
