"""The questions that a job asks before and after its work. Unknown never passes.

Each has a module: `wait.wait`, `pick.choose` and `check.check`. `answer` has what they all give.
"""
