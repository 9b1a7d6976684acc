# Reruns the failed jobs of retry-tests.yml if one of them has left that artifact.
on:
  workflow_run:
    workflows: [Tests]
    types: [completed]
permissions:
  actions: write
jobs:
  retry:
    if: github.event.workflow_run.conclusion == 'failure' && github.event.workflow_run.run_attempt < 3
    runs-on: ubuntu-latest
    steps:
      - run: |
          if gh run download "$RUN" --pattern "node-fault-$ATTEMPT-*"; then gh run rerun "$RUN" --failed; fi
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          RUN: ${{ github.event.workflow_run.id }}
          ATTEMPT: ${{ github.event.workflow_run.run_attempt }}
