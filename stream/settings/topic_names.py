"""The names of the service's topics."""

SITE_TOPIC_INFIX = "site."


class TopicNames:
    """The full name of each topic under `prefix`. `output_prefix`, if given, replaces it for the output topics.

    >>> names = TopicNames("green.", output_prefix="trailcast.")
    >>> names.event_batches, names.trails
    ('green.packs', 'trailcast.trails')
    """

    def __init__(self, prefix: str, output_prefix: str = "") -> None:
        output_prefix = output_prefix or prefix
        self._prefix = prefix
        self.events = prefix + "events"
        self.backfill = prefix + "backfill"
        self.recommendations = output_prefix + "recommendations"
        self.trails = output_prefix + "trails"
        self.rejected = output_prefix + "rejected"
        self.corrections = output_prefix + "corrections"
        self.event_batches = prefix + "packs"
        self.metadata = prefix + "metadata"
        self.state = prefix + "state"
        self.pois = prefix + "places"
        self.examples = prefix + "examples"
        self.shards = prefix + "shards"
        self.updates = prefix + "updates"
        self.models = prefix + "models"

    def get_site_topic(self, site: str) -> str:
        """Return the topic on the hub that only `site` writes."""
        return self._prefix + SITE_TOPIC_INFIX + site
