name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        part: [lint, test, e2e]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt && rustup default 1.95.0
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.part }}
      - run: .ci/run ${{ matrix.part }} --provider kind
      - if: failure() && matrix.part == 'e2e'
        uses: actions/upload-artifact@v4
        with:
          name: e2e-evidence
          path: target/e2e
          if-no-files-found: ignore
