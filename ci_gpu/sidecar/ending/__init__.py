"""Ends processes of the job, for `--kill-on-stall` and `--kill-leftovers`. Nothing else imports it.

The way in is `ender.JobEnder`. `job_processes.py` decides which processes may be ended, and `escalation.py`
ends them.
"""
