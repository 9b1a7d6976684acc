"""Takes a request to its receiver, over HTTP or gRPC, or writes its spans to a spool.

The way in is `client.Client`, for a receiver that `endpoint.find_endpoint` has found.
"""
