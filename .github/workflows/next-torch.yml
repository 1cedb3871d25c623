name: next torch

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  doctor:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      # A repository variable with the URL of torch's nightly index. Without it, the newest release is used.
      UV_INDEX: ${{ vars.TORCH_NIGHTLY_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uvx nox --sessions next-torch -- --prerelease=allow torch
