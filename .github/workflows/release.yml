name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  tests:
    uses: ./.github/workflows/tests.yml

  publish:
    needs: tests
    runs-on: ubuntu-latest
    timeout-minutes: 15
    environment: release
    permissions:
      contents: read
      id-token: write # trusted publishing
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - name: Make the README's links absolute, for the package index
        run: |
          here="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          sed -i -E "s#\]\(([^):]+\.png)\)#]($here/raw/$GITHUB_REF_NAME/\1)#g" README.md
          sed -i -E "s#\]\(([^):]+)\)#]($here/blob/$GITHUB_REF_NAME/\1)#g" README.md
      - run: uv build
      - run: uvx twine check --strict dist/*
      - name: Check that the tag is the version
        run: test -f "dist/torch_compat_shim-${GITHUB_REF_NAME#v}.tar.gz"
      - run: uv publish
