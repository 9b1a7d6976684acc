"""Turns a batch of records into OTLP requests. The way in is `encoder.Encoder`."""
