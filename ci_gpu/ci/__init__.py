"""Everything that ci-gpu knows about CI systems.

Each system has a folder, whose `identity.py` declares one `CiSystem`. `systems.py` lists those, and the rest
of the program asks its questions through the modules beside this one, without naming a system:

- `identity`: which job is this, and under which span do its spans go?
- `processes`: which processes belong to this job?
- `tokens`: which variables are credentials?
- `containers`: in which container does the job run, and which devices has it?
- `steps`: which step of the job is running?

A system's `hooks/` has the commands behind its action or plugin. They build on `integration/`.
"""
