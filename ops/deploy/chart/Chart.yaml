apiVersion: v2
name: trailcast
description: Streaming next-place prediction on an existing Kafka cluster
version: 0.1.0
kubeVersion: ">=1.27.0-0"
