"""Settings of the learners.

Each field is also a flag, a `TRAILCAST_*` variable and a TOML key. Each class docstring is the title of its group in
`--help` and in the settings reference.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

ModelComponent = Literal["revamp", "location-trails", "initiator", "app-encoding", "category-encoding", "time-encoding"]


class EmbeddingSettings(Struct, frozen=True):
    """LocationTrails"""

    dimension: Annotated[int, Meta(ge=2, le=512, description="Dimension of a POI vector.")] = 128
    trail_form: Annotated[
        Literal["full", "poi", "poi-user", "poi-week"],
        Meta(description="Tokens of a visit: user, POI and weekday or weekend, or one of the paper's reduced forms."),
    ] = "full"
    window: Annotated[int, Meta(ge=1, le=32, description="Number of context tokens on each side of a token.")] = 5
    negatives: Annotated[int, Meta(ge=1, le=32, description="Number of negative samples for each token pair.")] = 5
    subsample: Annotated[
        float, Meta(ge=0, le=1, description="Relative frequency above which a token is subsampled; 0 disables it.")
    ] = 1e-3
    epochs: Annotated[
        int,
        Meta(ge=1, le=10_000, description="Skip-gram passes over a file, or training steps for each streamed trail."),
    ] = 20
    embedding_rate: Annotated[float, Meta(gt=0, le=1000, description="Learning rate of the skip-gram.")] = 0.025
    trail_buffer: Annotated[
        int, Meta(ge=1, description="Maximum number of visits that a shard buffers to retrain on recent trails.")
    ] = 100_000
    trail_users: Annotated[
        int, Meta(ge=1, description="Maximum number of user vectors in a shard; the least recently used are evicted.")
    ] = 10_000


class ScorerSettings(Struct, frozen=True):
    """REVAMP and the ranking network"""

    text_encoder: Annotated[
        str, Meta(description="Hugging Face name or directory of the model that encodes category names, or `none`.")
    ] = "sentence-transformers/all-MiniLM-L6-v2"
    revamp_dim: Annotated[int, Meta(ge=16, le=512, multiple_of=16, description="Dimension of REVAMP's vectors.")] = 48
    revamp_blocks: Annotated[int, Meta(ge=1, le=8, description="Number of self-attention blocks in REVAMP.")] = 2
    sequence_length: Annotated[
        int, Meta(ge=2, le=512, description="Number of latest visits that REVAMP attends to.")
    ] = 12
    revamp_passes: Annotated[float, Meta(gt=0, le=100, description="Training passes of REVAMP over each visit.")] = 1
    habit_passes: Annotated[
        float, Meta(gt=0, le=100, description="Training passes of the ranking network over each example.")
    ] = 5
    ablate: Annotated[
        tuple[ModelComponent, ...], Meta(description="Model components to disable, to measure their effect.")
    ] = ()


class PrivacySettings(Struct, frozen=True):
    """Private POIs"""

    min_visitors: Annotated[
        int,
        Meta(ge=1, description="Distinct visitors that a POI needs before other users see it or it leaves a site."),
    ] = 5
    private_categories: Annotated[
        tuple[str, ...],
        Meta(description="Categories whose POIs are shown only to visitors, in addition to the built-in residences."),
    ] = ()


class RandomSettings(Struct, frozen=True):
    """Randomness"""

    seed: Annotated[int, Meta(ge=0, description="Seed of the initial weights and of sampling.")] = 0
