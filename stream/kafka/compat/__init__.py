"""All use of the private APIs of Faust, aiokafka and kafka-python.

Each patch has a contract test, in tests/unit/stream/kafka/compat or, if it needs a broker, in
tests/integration/test_kafka_compat.py. Run them before changing the pinned version of one of these libraries.
"""
