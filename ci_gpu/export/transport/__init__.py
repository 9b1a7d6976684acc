"""Delivers a request to its receiver over HTTP or gRPC, or writes its spans to a spool.

The entry point is `client.Client`, which takes an endpoint from `endpoint.find_endpoint`.
"""
