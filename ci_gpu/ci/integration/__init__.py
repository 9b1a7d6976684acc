"""What the hooks of all CI systems share.

A job's first hook calls `begin.begin_job`. Its last calls `finish.finish_job`, holds the result to the budget
with `finish.check_budget`, and saves it to a `baselines.BaselineStore`.
"""
