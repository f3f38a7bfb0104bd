"""Settings of training rounds and merging."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

_INITIAL_ROUND_VISITS = 200


class RoundSettings(Struct, frozen=True):
    """Rounds"""

    shards: Annotated[int, Meta(ge=1, le=256, description="Number of user groups that are trained separately.")] = 2
    merge_rule: Annotated[
        Literal["bounded-sum", "average"],
        Meta(description="How shards' changes to a row combine; `average` is Eq. 5 of the LocationTrails paper."),
    ] = "bounded-sum"
    round_visits: Annotated[
        int, Meta(ge=1, description="Visits per round, summed over all shards. A new model uses shorter rounds.")
    ] = 2000
    round_deadline: Annotated[
        float, Meta(gt=0, description="Seconds after which a shard with fewer visits sends its update anyway.")
    ] = 300
    merge_deadline: Annotated[
        float, Meta(gt=0, description="Seconds that the aggregator waits for missing shards or sites.")
    ] = 30
    learner_cpu: Annotated[
        float, Meta(gt=0, le=1, description="Fraction of one core that a learner's rounds may use, after a burst.")
    ] = 0.25
    max_places: Annotated[
        int, Meta(ge=1, description="Maximum number of POIs in a model. The least recently updated are evicted.")
    ] = 1_000_000
    keep_models: Annotated[int, Meta(ge=2, description="Number of served models retained for rollback.")] = 5

    def compute_round_size(self, trained_visit_count: int) -> int:
        """Return the number of visits in the next round of a model trained on `trained_visit_count` visits.

        Early rounds are shorter, because a new model improves fastest.
        """
        return min(self.round_visits, _INITIAL_ROUND_VISITS + trained_visit_count // 4)
