"""Backup, restore, export and cut-over of a deployment on Kafka."""
