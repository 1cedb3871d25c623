name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    outputs:
      sessions: ${{ steps.matrix.outputs.sessions }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - id: matrix
        run: echo "sessions=$(uvx nox --list --json --tags tests | jq -c 'map(.session)')" >> "$GITHUB_OUTPUT"
      - run: uvx nox --sessions lint types packaging -- --delete-env

  cpu:
    needs: checks
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.checks.outputs.sessions) }}
        include:
          - session: lower-bounds
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uvx nox --sessions "${{ matrix.session }}" -- --integration

  gpu:
    needs: checks
    # Set the repository variable GPU_RUNNER to the runners' label. A fork's code never runs on them.
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.GPU_RUNNER }}
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.checks.outputs.sessions) }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uvx nox --sessions "${{ matrix.session }}" -- --integration --require-gpu --delete-env
