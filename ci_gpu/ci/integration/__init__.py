"""Code that the hooks of all CI systems share.

A job's first hook calls `begin.begin_job`. The last hook calls `finish.finish_job`, checks the budget with
`finish.check_budget`, and saves the run to a `baselines.BaselineStore`.
"""
