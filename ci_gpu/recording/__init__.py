"""The on-disk recording format, and the files through which a job communicates with its sampler.

A recording is a directory with one segment, a file of JSON lines, for each run of a sampler. The entry points
are `reader.open_recording` to read a recording, and `writer.LiveSegment` to write a segment.
"""
