name: Slash commands

on:
  issue_comment:
    types: [created]

permissions: {}
# This workflow runs for the default branch, whose cache every other branch reads.
cache-mode: none

jobs:
  accept:
    if: >-
      github.event.issue.pull_request &&
      (startsWith(github.event.comment.body, '/rerun-') ||
      startsWith(github.event.comment.body, '/tag-and-rerun-ci'))
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      actions: write
      contents: read
      pull-requests: write
    outputs:
      commit: ${{ steps.accept.outputs.commit }}
      jobs: ${{ steps.accept.outputs.jobs }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - id: accept
        run: python3 -m ci.handler accept
        working-directory: scripts
        env:
          GITHUB_TOKEN: ${{ github.token }}
          CPU_RUNNER: ${{ vars.CPU_RUNNER || 'ubuntu-24.04' }}
          CUDA_RUNNER: ${{ vars.CUDA_RUNNER }}

  # The only job with the pull request's code in it.
  test:
    needs: accept
    if: needs.accept.outputs.jobs
    name: ${{ matrix.test }} # the reply finds the job by this name
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.accept.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
          ref: ${{ needs.accept.outputs.commit }}
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - run: python3 scripts/slash.py
        env:
          SLASH_COMMAND: /rerun-test ${{ matrix.test }}

  reply:
    needs: [accept, test]
    if: always() && needs.accept.outputs.jobs
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      actions: read
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: python3 -m ci.handler reply
        working-directory: scripts
        env:
          GITHUB_TOKEN: ${{ github.token }}
          COMMIT: ${{ needs.accept.outputs.commit }}
          JOBS: ${{ needs.accept.outputs.jobs }}
