name: tox

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {env: checks, python: "3.11"}
          - {env: oldest, python: "3.11"}
          - {env: newest, python: "3.12"}
    runs-on: ubuntu-latest
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --init  # reaps the processes that the tests kill
    timeout-minutes: 60
    env:
      PIP_NO_CACHE_DIR: "1"  # torch's CUDA wheels would not fit on the disk twice
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/programs
      - run: pip install tox
      - run: tox -e ${{ matrix.env }}
