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

  third-party:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uvx nox --sessions third-party -- --delete-env
