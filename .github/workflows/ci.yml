name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          cache: false
      - uses: mamba-org/setup-micromamba@v3
      # One test makes a PID namespace, which Ubuntu denies to users by default.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  action:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    strategy:
      fail-fast: false
      matrix:
        container: ["", "python:3.10-slim", "python:3.13-slim"]
    container: ${{ matrix.container }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./
        with:
          source: simulated # hosted runners have no GPU
      - run: ci-gpu mark work && sleep 3
      - uses: ./
        id: gpu
        with:
          command: stop
          max-memory: 1TiB
      - run: test "$PEAK" -gt 0
        env:
          PEAK: ${{ steps.gpu.outputs.peak-memory-bytes }}
