# Apart from pull-request.yml, because GitHub re-runs only a workflow that has finished. Without
# the label this one ends in seconds, ready for /tag-and-rerun-ci.
name: Server tests

on: pull_request

permissions:
  contents: read
cache-mode: none

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  label:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: python3 -m ci.handler gate
        working-directory: scripts
        env:
          GITHUB_TOKEN: ${{ github.token }}

  server:
    needs: label
    strategy:
      fail-fast: false
      matrix:
        part: [0, 1]
    runs-on: ${{ vars.CPU_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - run: >-
          python3 scripts/test.py --no-lint --suite server
          --auto-partition-size "$PARTS" --auto-partition-id "$PART"
        env:
          PARTS: ${{ strategy.job-total }}
          PART: ${{ matrix.part }}
