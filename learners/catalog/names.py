"""The texts of the names that POIs refer to, and what the settings and the vocabulary say about them."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.columns import CATEGORY_NAME, HOURS_NAME, CatalogColumns, mark_named_rows
from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.catalog.search_tree import OPENING_HOURS_LABEL
from trailcast.learners.catalog.vocabulary import Vocabulary
from trailcast.learners.kernels.key_table import remove_row


class _Category(NamedTuple):
    name_row: int
    is_endorsed: bool


class NameRegistry:
    """Completes the records of `columns.names`, and passes their references on to `vocabulary`.

    Attributes:
        texts: The text of each name by its row.
        label_count: The exclusive upper bound of the labels.
        outdated_categories: The names whose index or visibility in `vocabulary` has changed.
    """

    def __init__(self, vocabulary: Vocabulary, private_categories: PrivateCategories) -> None:
        self.texts: dict[int, str] = {}
        self.label_count = OPENING_HOURS_LABEL + 1
        self.outdated_categories: set[str] = set()
        self._vocabulary, self._private_categories = vocabulary, private_categories
        self._categories: dict[str, _Category] = {}
        self._labels: dict[tuple[int, str], int] = {}
        self._label_name_counts: Counter[int] = Counter()
        self._free_labels: list[int] = []

    def find_label(self, kind: int, text: str) -> int:
        """Return the label of a category or a tag, ignoring case, or -1 if no POI has it."""
        return self._labels.get((kind, text.casefold()), -1)

    def synchronize_names(self, columns: CatalogColumns) -> None:
        """Process `columns.changed_names`, and mark the POIs whose categories may change as a result."""
        names, totals, new_rows = columns.names, columns.totals[0], []
        for row in columns.changed_names[: totals["changed_name_count"]].tolist():
            name = names[row]
            name["is_changed"] = False
            if row not in self.texts:
                self._register_name(columns, row)
                new_rows.append(row)
            if name["kind"] == CATEGORY_NAME:
                self._update_references(row, name)
            if not name["reference_count"]:
                self._release_name(columns, row)
        totals["changed_name_count"] = 0
        is_outdated = np.zeros(len(names), np.bool_)
        for text in self.outdated_categories & self._categories.keys():
            row = self._categories[text].name_row
            state = self._vocabulary.get_index(text), self._vocabulary.is_public_name(text)
            is_outdated[row] = state != (names[row]["vocabulary_index"], names[row]["is_public"])
            names[row]["vocabulary_index"], names[row]["is_public"] = state
        self.outdated_categories.clear()
        is_outdated[new_rows] = False  # Their POIs are marked already.
        if is_outdated.any():
            mark_named_rows(columns, is_outdated)

    def _register_name(self, columns: CatalogColumns, row: int) -> None:
        name = columns.names[row]
        start, kind = name["text_start"], int(name["kind"])
        text = columns.inputs.words.view(np.uint8)[start : start + name["text_length"]].tobytes().decode()
        self.texts[row], name["label"] = text, OPENING_HOURS_LABEL
        if kind == CATEGORY_NAME:
            name["is_private"] = self._private_categories.is_private_name(text)
            self.outdated_categories.add(text)
        if kind != HOURS_NAME:
            if (label := self.find_label(kind, text)) < 0:
                label = self._free_labels.pop() if self._free_labels else self.label_count
                self._labels[kind, text.casefold()], self.label_count = label, max(self.label_count, label + 1)
            name["label"] = label
            self._label_name_counts[label] += 1

    def _update_references(self, row: int, name: np.void) -> None:
        text = self.texts[row]
        old = {text: previous.is_endorsed} if (previous := self._categories.pop(text, None)) else {}
        new = {text: bool(name["endorsement_count"])} if name["reference_count"] else {}
        if new:
            self._categories[text] = _Category(row, new[text])
        self.outdated_categories |= self._vocabulary.replace_references(old, new)

    def _release_name(self, columns: CatalogColumns, row: int) -> None:
        text, kind, label = self.texts.pop(row), int(columns.names[row]["kind"]), int(columns.names[row]["label"])
        if kind != HOURS_NAME:
            self._label_name_counts[label] -= 1
            if not self._label_name_counts[label]:
                del self._labels[kind, text.casefold()]
                self._free_labels.append(label)
        columns.names[row] = 0
        remove_row(columns.name_table, row)
