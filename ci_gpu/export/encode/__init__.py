"""Turns a batch of records into OTLP requests. The entry point is `encoder.Encoder`."""
