# A job that leaves an artifact if it would likely pass on another node. retry.yml then reruns it.
name: Tests
on: push
jobs:
  tests:
    runs-on: self-hosted
    steps:
      - uses: OWNER/ci-gpu@main
        with:
          tests: true
      - run: pytest tests/
      - uses: OWNER/ci-gpu@main
        id: gpu
        if: failure()
        with:
          command: stop
      - uses: actions/upload-artifact@v6
        if: failure() && steps.gpu.outputs.retry == 'true'
        with:
          name: node-fault-${{ github.run_attempt }}-${{ github.job }}-${{ strategy.job-index }}
          path: ${{ steps.gpu.outputs.report-path }}
