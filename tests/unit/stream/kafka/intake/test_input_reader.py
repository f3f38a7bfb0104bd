from unittest.mock import Mock

import pytest
from kafka import OffsetAndMetadata, TopicPartition
from kafka.errors import OffsetOutOfRangeError

from trailcast.errors import TrailcastError
from trailcast.stream.kafka.intake.input_reader import InputReader
from trailcast.stream.settings.kafka import KafkaSettings

PARTITION = TopicPartition("trailcast.events", 0)


@pytest.mark.parametrize("trigger", ["rebalance", "offset out of range"])
def test_recreated_topic_is_not_read_under_its_old_id(trigger):
    consumer, report_loss, check_topics = Mock(), Mock(), Mock()
    consumer.assignment.return_value = {PARTITION}
    consumer.committed.return_value = OffsetAndMetadata(300, "old-id", -1)
    reader = InputReader(KafkaSettings(), consumer, {PARTITION.topic: "old-id"}, report_loss, Mock(), check_topics)
    reader.poll_records(0)

    check_topics.side_effect = TrailcastError("the topic was deleted")
    if trigger == "rebalance":
        consumer.group_metadata.return_value = Mock(generation_id=2)
        consumer.committed.return_value = OffsetAndMetadata(0, "", -1)
    else:
        consumer.poll.side_effect = OffsetOutOfRangeError({PARTITION: 300})
    with pytest.raises(TrailcastError, match="deleted"):
        reader.poll_records(0)
    assert reader.positions[PARTITION].offset == 300
    report_loss.assert_not_called()
