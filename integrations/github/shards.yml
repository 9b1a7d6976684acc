# A suite in four shards, with one baseline and one page for the whole build.
on: [push, pull_request]
jobs:
  unit:
    runs-on: self-hosted
    strategy:
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: OWNER/ci-gpu@main
        with:
          job-name: unit # The same name makes the jobs shards of one run.
          baseline: true
          save-baseline: false # The last job saves it.
      - uses: actions/checkout@v6
      - run: ./run-shard ${{ matrix.shard }} # your own command
      - uses: OWNER/ci-gpu@main
        id: gpu
        if: always()
        with:
          command: stop
      - uses: actions/upload-artifact@v6
        if: always() && steps.gpu.outputs.report-path
        with:
          name: ci-gpu-${{ github.job }}-${{ strategy.job-index }}-${{ github.run_attempt }}
          path: ${{ steps.gpu.outputs.report-path }}

  overview:
    needs: unit
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: ci-gpu-*
          path: reports
      - uses: OWNER/ci-gpu@main
        with:
          command: overview
          reports: reports
          baseline: true
