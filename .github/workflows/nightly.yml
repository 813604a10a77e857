name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read
cache-mode: none

jobs:
  cpu:
    strategy:
      fail-fast: false
      matrix:
        part: [0, 1, 2, 3]
    runs-on: ${{ vars.CPU_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - run: | # for the dashboard, and for the Mooncake store, which runs in a private network
          sudo apt-get update && sudo apt-get install -y --no-install-recommends libibverbs1 prometheus
          sudo sysctl -e kernel.apparmor_restrict_unprivileged_userns=0
      - run: >-
          python3 scripts/test.py --suite unit --suite server --suite nightly
          --auto-partition-size "$PARTS" --auto-partition-id "$PART"
        env:
          PARTS: ${{ strategy.job-total }}
          PART: ${{ matrix.part }}

  cuda:
    if: vars.CUDA_RUNNER
    runs-on: ${{ vars.CUDA_RUNNER }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - run: nvidia-smi # without a GPU the tests would skip, and the job pass
      - run: python3 scripts/test.py --no-lint --hw cuda
