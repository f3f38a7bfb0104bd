"""The HTTP API. Every instance runs a gateway, which forwards each query to the worker that owns the user."""
