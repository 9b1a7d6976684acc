"""The on-disk format, and the files through which a job talks to its sampler.

A recording is a directory with one segment, a file of JSON lines, for each run of a sampler. The ways in
are `reader.open_recording` to read one, and `writer.LiveSegment` to write a segment.
"""
