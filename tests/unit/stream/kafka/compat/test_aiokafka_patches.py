"""Contracts of the patches with aiokafka's client."""

import asyncio
from types import SimpleNamespace

from aiokafka import AIOKafkaClient
from aiokafka.protocol.metadata import MetadataRequest_v5

from trailcast.stream.kafka.compat.aiokafka_patches import disable_topic_auto_creation


def test_metadata_requests_do_not_create_topics():
    requests = []

    async def send_request(request):
        requests.append(request.build(MetadataRequest_v5))
        return SimpleNamespace(brokers=[])

    async def get_connection(_node_id):
        return SimpleNamespace(send=send_request)

    async def update_metadata():
        client = AIOKafkaClient()
        client._get_conn, client.cluster.brokers = get_connection, lambda: [SimpleNamespace(nodeId=1)]
        await client._metadata_update(client.cluster, ["state"])

    disable_topic_auto_creation()
    asyncio.run(update_metadata())
    assert [(request.topics, request.allow_auto_topic_creation) for request in requests] == [(["state"], False)]
