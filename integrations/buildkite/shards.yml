# A suite in 40 shards, with one annotation for all of them.
steps:
  - command: pytest tests/
    parallelism: 40
    plugins:
      - https://github.com/OWNER/ci-gpu.git/buildkite-hooks#main:
          artifact: true
          annotate: never
  - wait: ~
    continue_on_failure: true
  - commands:
      - mkdir -p reports
      - buildkite-agent artifact download "ci-gpu-*.json" reports/
      - ci-gpu overview reports/ --format markdown | buildkite-agent annotate --context ci-gpu
