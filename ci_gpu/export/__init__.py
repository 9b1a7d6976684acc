"""Turns a recording into OpenTelemetry's spans and metrics, and delivers them.

`exporter.Exporter` does so while a run is sampled, and `flush.Flusher` afterwards. Both go through a
`queue.BatchQueue`, which cuts records into batches (`batcher`), has them encoded (`encode/`) and sends them
(`retry`, `transport/`). A "signal" is OpenTelemetry's word for a kind of data: traces or metrics.
"""
