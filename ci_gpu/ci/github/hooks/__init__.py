"""The commands behind the GitHub Action.

github-action/ runs them, and turns their stderr into an annotation. `start` is the Action's first step, and
`stop` is its post step. `early_stop` and `overview` are the steps with `command: stop` and `command:
overview`.
"""
