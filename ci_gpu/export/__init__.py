"""Turns a recording into OpenTelemetry spans and metrics, and delivers them.

`exporter.Exporter` exports while a run is being sampled, and `flush.Flusher` exports afterwards. Both use a
`queue.BatchQueue`, which splits records into batches (`batcher`), encodes them (`encode/`) and sends them
(`retry`, `transport/`).

A "signal" is OpenTelemetry's word for a kind of data: traces or metrics. A batch is "closed" once its range
of records is final, and is then "owed" until it has been delivered.
"""
