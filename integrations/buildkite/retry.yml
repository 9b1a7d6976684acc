# Retries a job that would likely pass on another node.
steps:
  - command: pytest tests/
    plugins:
      - https://github.com/OWNER/ci-gpu.git/buildkite-hooks#main:
          tests: true
          exit-on-node-fault: 75
    retry:
      automatic:
        - exit_status: 75
          limit: 2
