name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
    inputs:
      slow:
        description: Also run the tests marked slow
        type: boolean
        default: false

permissions:
  contents: read

env:
  SLOW: ${{ inputs.slow && '--slow' || '' }}

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    outputs:
      sessions: ${{ steps.matrix.outputs.sessions }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # packaging installs from a git+file:// URL, and a shallow clone cannot be fetched from
      - uses: astral-sh/setup-uv@v6
      - id: matrix
        run: echo "sessions=$(uvx nox --list --json --tags tests | jq -c 'map(.session)')" >> "$GITHUB_OUTPUT"
      - run: uvx nox --sessions lint types packaging -- --delete-env

  cpu:
    needs: checks
    runs-on: ubuntu-latest
    timeout-minutes: ${{ inputs.slow && 240 || 90 }}
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.checks.outputs.sessions) }}
        include:
          - session: lower-bounds
          - session: simulated-cuda
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uvx nox --sessions "${{ matrix.session }}" -- --integration ${SLOW:+"$SLOW"}

  gpu:
    needs: checks
    # Set the repository variable GPU_RUNNER to the runners' label. A fork's code never runs on them.
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: ${{ inputs.slow && 240 || 90 }}
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.checks.outputs.sessions) }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uvx nox --sessions "${{ matrix.session }}" -- --integration --require-gpu --delete-env ${SLOW:+"$SLOW"}
