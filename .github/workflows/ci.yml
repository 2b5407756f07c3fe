name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the version comes from the history
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: .tools
          key: tools-${{ runner.arch }}-${{ hashFiles('Makefile', 'integration/make/*.mk') }}
      # It calls the make targets, one of which leaves the packages.
      - run: .ci/run
        env:
          DEBIAN_MIRROR: https://ftp.debian.org/debian # for the NVIDIA driver's packages
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: bin/packages/
