"""REVAMP's Embedding Initiator (Eq. 5–10): category vectors from the text of their names and their co-occurrence."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch.nn import functional

from trailcast.learners.catalog.vocabulary import MAX_VOCABULARY_SIZE
from trailcast.learners.core.keys import find_sorted_keys, hash_category
from trailcast.learners.core.optimizer import AdamW, to_tensor
from trailcast.learners.core.parameters import Parameter, ParameterLayout, get_table_keys, normalize_rows
from trailcast.learners.core.seeding import generate_seeded_rows
from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.revamp.parameters import INITIATOR_APP_CATEGORIES, INITIATOR_POI_CATEGORIES

TextEncoderFunction = Callable[[list[str]], np.ndarray]

COOCCURRENCE_LOSS_WEIGHT = 0.5
"""Gamma in Eq. 10."""
_STEP_COUNT = 100
_BATCH_SIZE = 256
_LEARNING_RATE = 0.01
_FIRST_REFRESH_VISITS = 1000
_MAX_REFRESH_INTERVAL_VISITS = 1_000_000

# All shards and sites must use the same salts, to give a category the same vector.
_TEXT_SEED_SALT = 0x1417
_PROJECTION_SEED_SALT = 0x1418

# The parameters of one refresh. None is stored or has random initial values, so these names are not part of a format.
_APP_VECTORS = "apps"
_CATEGORY_VECTORS = "categories"
_TEXT_PROJECTIONS = "projections"
_MATCH_WEIGHTS = "match"
_MATCH_BIAS = "bias"


class Initiator:
    """Gives each new category a vector from its name, and periodically retrains the vectors of all categories.

    Each refresh restarts from the names, so its result stays close to the previous one and to those of other sites.

    Args:
        width: The dimension of the vectors.
        seed: The model's seed.
        encode: The text encoder, or `None` to use seeded vectors in place of text embeddings.
        refreshes: Whether this shard retrains the vectors. Exactly one shard should.
    """

    def __init__(self, width: int, seed: int, encode: TextEncoderFunction | None, refreshes: bool) -> None:
        self._width = width
        self._seed = seed
        self._encode = encode
        self._refreshes = refreshes
        self.names: dict[int, str] = {}
        """Category names by key, least recently registered first."""

    def register_names(self, names: Iterable[str]) -> None:
        """Record category `names` by key, and evict the least recently registered beyond the limit."""
        for name in names:
            key = hash_category(name)
            self.names.pop(key, None)
            self.names[key] = name
        while len(self.names) > 2 * MAX_VOCABULARY_SIZE:
            del self.names[next(iter(self.names))]

    def prune_names(self, records: np.ndarray) -> None:
        """Delete the names that none of the visit `records` refers to."""
        used_keys = set(np.union1d(records["categories"], records["visit"]["apps"]).tolist())
        self.names = {key: name for key, name in self.names.items() if key in used_keys}

    def compute_vectors(
        self, model: Weights, records: np.ndarray, previous_visit_count: int, visit_count: int
    ) -> dict[str, Rows]:
        """Return overwrite tables with the vectors of the categories in `records`.

        If a refresh is due between the shard's totals `previous_visit_count` and `visit_count`, all vectors are
        retrained. Otherwise the result holds only the categories that `model` lacks.
        """
        visit_apps, visit_categories = records["visit"]["apps"], records["categories"]
        named_keys = np.fromiter(self.names, np.int64)
        app_keys = np.intersect1d(visit_apps[visit_apps != 0], named_keys)
        category_keys = np.intersect1d(visit_categories[visit_categories != 0], named_keys)
        if self._refreshes and _count_refreshes(previous_visit_count) != _count_refreshes(visit_count):
            pairs = _find_cooccurring_pairs(visit_apps, visit_categories, app_keys, category_keys)
            if len(pairs):
                app_vectors, category_vectors = self._train_vectors(
                    self._encode_names(app_keys), self._encode_names(category_keys), pairs
                )
                return {
                    INITIATOR_APP_CATEGORIES: Rows(app_keys, app_vectors),
                    INITIATOR_POI_CATEGORIES: Rows(category_keys, category_vectors),
                }
        tables = {}
        for table_name, keys in ((INITIATOR_POI_CATEGORIES, category_keys), (INITIATOR_APP_CATEGORIES, app_keys)):
            if len(new_keys := np.setdiff1d(keys, get_table_keys(model.overwrite_tables, table_name))):
                tables[table_name] = Rows(new_keys, self._project_texts(self._encode_names(new_keys)))
        return tables

    def _encode_names(self, keys: np.ndarray) -> np.ndarray:
        """Return the normalized text embeddings of the category `keys`, or seeded vectors without an encoder."""
        if self._encode is None:
            return normalize_rows(generate_seeded_rows(keys, 4 * self._width, self._seed, _TEXT_SEED_SALT))
        return normalize_rows(np.asarray(self._encode([self.names[key] for key in keys.tolist()]), np.float32))

    def _generate_projection(self, text_dimension: int) -> np.ndarray:
        """Return a seeded `[text_dimension, width]` matrix whose elements have the variance 1 / width."""
        rows = generate_seeded_rows(np.arange(text_dimension), self._width, self._seed, _PROJECTION_SEED_SALT)
        return rows * (12 / self._width) ** 0.5

    def _project_texts(self, texts: np.ndarray) -> np.ndarray:
        """Apply Eq. 8 and 9 with untrained weights. The ReLU is omitted: it would make all vectors nearly parallel."""
        return normalize_rows(texts @ self._generate_projection(texts.shape[1]))

    def _train_vectors(
        self, app_texts: np.ndarray, category_texts: np.ndarray, pairs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Minimize Eq. 10, and return the normalized app category vectors and POI category vectors.

        Eq. 5 also receives the elementwise product of a pair, because a linear layer on the concatenation alone cannot
        model their interaction.
        """
        width, projection = self._width, self._generate_projection(app_texts.shape[1])
        layout = ParameterLayout(
            "initiator",
            {
                _APP_VECTORS: Parameter((len(app_texts), width), mean=self._project_texts(app_texts)),
                _CATEGORY_VECTORS: Parameter((len(category_texts), width), mean=self._project_texts(category_texts)),
                _TEXT_PROJECTIONS: Parameter((2, *projection.shape), mean=projection),
                _MATCH_WEIGHTS: Parameter((3 * width,), mean=np.repeat([0.0, 0.0, 4.0], width)),
                _MATCH_BIAS: Parameter(()),
            },
        )
        flat_parameters = to_tensor(layout.load_flat_parameters(Weights(), self._seed)).requires_grad_()
        texts = to_tensor(app_texts), to_tensor(category_texts)
        optimizer = AdamW(len(flat_parameters))
        rng = np.random.default_rng(self._seed)
        # Each positive pair has two negatives: one with another POI category, and one with another app category.
        labels = to_tensor(np.repeat(np.array([1, 0, 0], np.float32), _BATCH_SIZE))
        for _ in range(_STEP_COUNT):
            dense = layout.reshape_parameters(flat_parameters.split(layout.sizes))
            positives, negatives = pairs[rng.integers(len(pairs), size=(2, _BATCH_SIZE))]
            app_indices = np.concatenate([positives[:, 0], positives[:, 0], negatives[:, 0]])
            category_indices = np.concatenate([positives[:, 1], negatives[:, 1], positives[:, 1]])
            apps = dense[_APP_VECTORS][to_tensor(app_indices)]
            categories = dense[_CATEGORY_VECTORS][to_tensor(category_indices)]
            pair_features = torch.cat([apps, categories, apps * categories], dim=1)
            logits = pair_features @ dense[_MATCH_WEIGHTS] + dense[_MATCH_BIAS]  # Eq. 5
            cooccurrence_loss = 3 * functional.binary_cross_entropy_with_logits(logits, labels)  # Eq. 6
            text_loss = sum(  # Eq. 7
                (dense[name] - functional.normalize(texts[i] @ dense[_TEXT_PROJECTIONS][i])).square().sum(1).mean()
                for i, name in enumerate((_APP_VECTORS, _CATEGORY_VECTORS))
            )
            loss = COOCCURRENCE_LOSS_WEIGHT * cooccurrence_loss + (1 - COOCCURRENCE_LOSS_WEIGHT) * text_loss
            (gradient,) = torch.autograd.grad(loss, flat_parameters)
            optimizer.step(flat_parameters, gradient, _LEARNING_RATE)
        trained = layout.split_parameters(flat_parameters.detach().cpu().numpy())
        return normalize_rows(trained[_APP_VECTORS]), normalize_rows(trained[_CATEGORY_VECTORS])


def _count_refreshes(visit_count: int) -> int:
    """Return the number of refreshes due by `visit_count`: one per quadrupling, up to the maximum interval."""
    doubling_count = (min(visit_count, _MAX_REFRESH_INTERVAL_VISITS) // _FIRST_REFRESH_VISITS).bit_length()
    return (doubling_count + 1) // 2 + visit_count // _MAX_REFRESH_INTERVAL_VISITS


def _find_cooccurring_pairs(
    visit_apps: np.ndarray, visit_categories: np.ndarray, app_keys: np.ndarray, category_keys: np.ndarray
) -> np.ndarray:
    """Return each (app category, POI category) pair of each visit, as indices into `app_keys` and `category_keys`."""
    app_indices, has_app = find_sorted_keys(app_keys, visit_apps)
    category_indices, has_category = find_sorted_keys(category_keys, visit_categories)
    visits, app_slots, category_slots = np.nonzero(has_app[:, :, None] & has_category[:, None])
    return np.stack([app_indices[visits, app_slots], category_indices[visits, category_slots]], axis=1)
