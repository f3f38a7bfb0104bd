"""The category names that can be predicted, and which of them may be shown to users who did not send them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from trailcast.learners.core.keys import hash_category

MAX_VOCABULARY_SIZE = 4096
MAX_PRIVATE_NAME_COUNT = 1024
"""Names that are not public occupy at most this many indices, and give them up when public names need them."""


class Vocabulary:
    """Category names in use, indexed from 1. Index 0 means no category, and a free index has the key 0.

    A name is public once `min_user_count` users have sent it, or while a reference endorses it. `version` changes
    whenever `keys` does. `withdrawn_names` collects the names that stop being public.

    >>> vocabulary = Vocabulary(min_user_count=2)
    >>> vocabulary.add_users("Music", 2), vocabulary.add_users("Diary", 1), vocabulary.add_users("Music", 1)
    ({'Music'}, {'Diary'}, set())
    >>> vocabulary.is_public_name("Music"), vocabulary.is_public_name("Diary")
    (True, False)
    """

    def __init__(self, min_user_count: int) -> None:
        self.names = [""]
        self.keys = [0]
        self.is_public = np.zeros(MAX_VOCABULARY_SIZE, np.bool_)
        self.user_counts = np.zeros(MAX_VOCABULARY_SIZE, np.float32)
        self.version = 0
        self.withdrawn_names: set[str] = set()
        self._min_user_count = min_user_count
        self._user_counts: Counter[str] = Counter()
        self._reference_counts: Counter[str] = Counter()
        self._endorsement_counts: Counter[str] = Counter()
        self._public_names: set[str] = set()
        self._index_by_name: dict[str, int] = {}
        self._private_indices: set[int] = set()
        self._free_indices: list[int] = []

    def get_index(self, name: str) -> int:
        """Return the index of `name`, or 0 if it has none."""
        return self._index_by_name.get(name, 0)

    def is_public_name(self, name: str) -> bool:
        return name in self._public_names

    def get_visible_mask(self, own_names: Collection[str]) -> np.ndarray:
        """Return for each index whether the name is public or among `own_names`. The result must not be modified."""
        if self._public_names.issuperset(own_names):
            return self.is_public
        mask = self.is_public[: len(self.names)].copy()
        mask[list(map(self.get_index, own_names))] = True
        return mask

    def get_names(self, include_private: bool) -> set[str]:
        """Return the names in use, including those without an index."""
        return self._public_names.union(*((self._user_counts, self._reference_counts) if include_private else ()))

    def add_users(self, name: str, change: int) -> set[str]:
        """Add `change` to the user count of `name`. Returns the names whose index or visibility changed."""
        _add_count(self._user_counts, name, change)
        return self._update_names((name,))

    def replace_references(self, old: Mapping[str, bool], new: Mapping[str, bool]) -> set[str]:
        """Replace the names that one POI uses, each mapped to whether it is endorsed. Returns as `add_users` does."""
        names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
        for name in names:
            _add_count(self._reference_counts, name, (name in new) - (name in old))
            _add_count(self._endorsement_counts, name, new.get(name, False) - old.get(name, False))
        return self._update_names(names)

    def _update_names(self, names: Iterable[str]) -> set[str]:
        changed_names = set()
        for name in names:
            previous_state = self.get_index(name), self.is_public_name(name)
            is_public = name in self._endorsement_counts or self._user_counts[name] >= self._min_user_count
            if is_public:
                self._public_names.add(name)
            elif name in self._public_names:
                self._public_names.remove(name)
                self.withdrawn_names.add(name)
            if name not in self._user_counts and name not in self._reference_counts:
                self._release_index(name)
            elif name not in self._index_by_name:
                if is_public and len(self._index_by_name) == MAX_VOCABULARY_SIZE - 1 and self._private_indices:
                    changed_names.add(evicted_name := self.names[max(self._private_indices)])
                    self._release_index(evicted_name)
                if is_public or len(self._private_indices) < MAX_PRIVATE_NAME_COUNT:
                    self._allocate_index(name)
            if index := self.get_index(name):
                self.is_public[index], self.user_counts[index] = is_public, self._user_counts[name]
                (self._private_indices.discard if is_public else self._private_indices.add)(index)
            if (index, is_public) != previous_state:
                changed_names.add(name)
        return changed_names

    def _allocate_index(self, name: str) -> None:
        if not self._free_indices and len(self.names) < MAX_VOCABULARY_SIZE:
            self._free_indices.append(len(self.names))
            self.names.append("")
            self.keys.append(0)
        if self._free_indices:
            index = self._index_by_name[name] = self._free_indices.pop()
            self.names[index], self.keys[index] = name, hash_category(name)
            self.version += 1

    def _release_index(self, name: str) -> None:
        if index := self._index_by_name.pop(name, 0):
            self.names[index], self.keys[index], self.is_public[index], self.user_counts[index] = "", 0, False, 0
            self._private_indices.discard(index)
            self._free_indices.append(index)
            self.version += 1


def _add_count(counts: Counter[str], name: str, change: int) -> None:
    counts[name] += change
    if counts[name] <= 0:
        del counts[name]
