"""Checks that each release's files still open, and that the names which the docs show exist.

Each stored format has one reader: `recording/codec.py`, `report/formats/json_reader.py`, `baseline/storage/`
and `inprocess/groups.py`. No code exists only so that old programs run.

- For a new name, field or type of record, keep the format's version. Readers pass over what they do not know.
- For something that an older reader would misread, raise that format's `FORMAT`, and go on reading the
  earlier ones.
- For a release, add samples with `make_sample.py`.
"""
