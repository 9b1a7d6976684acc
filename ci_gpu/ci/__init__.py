"""Everything that ci-gpu knows about CI systems.

Each system has a folder, whose `identity.py` declares one `CiSystem`. `systems.py` lists them. The rest of
the program never names a system, and uses these modules instead:

- `identity`: which job is this, and what is the parent of its spans?
- `processes`: which processes belong to this job?
- `tokens`: which variables are credentials?
- `containers`: which container does the job run in, and which devices does that container have?
- `steps`: which step of the job is running?

A system's `hooks/` folder has the commands behind its action or plugin. They build on `integration/`.
"""
