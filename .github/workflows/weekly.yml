name: weekly

on:
  schedule:
    - cron: "43 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    uses: ./.github/workflows/tests.yml
    with:
      slow: true

  outside-code:
    strategy:
      fail-fast: false
      matrix:
        session: [third-party, torch-suite, old-packages]
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - if: matrix.session == 'torch-suite'
        uses: mamba-org/setup-micromamba@v2
      - run: uvx nox --sessions ${{ matrix.session }} -- --delete-env
