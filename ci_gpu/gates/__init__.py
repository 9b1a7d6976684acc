"""The gates: checks that a job runs before and after its work. An unknown result never passes.

The entry points are `wait.wait`, `pick.choose` and `check.check`. `answer` defines their result types.
"""
