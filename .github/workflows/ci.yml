name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: sudo apt-get update -qq && sudo apt-get install -qq libmecab-dev
      - run: bash .ci/run
        env:
          # The default index has only the CUDA build of torch, which is several GB.
          UV_TORCH_BACKEND: cpu
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
