# Retries a job that would likely pass on another node.
tests:
  script:
    - ci-gpu run --tests --exit-on-node-fault 75 -- pytest tests/
  retry:
    max: 2
    exit_codes: 75
