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
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
      - run: pipx install uv
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
        env:
          TORCH_INSTALLER: uv pip install --torch-backend cpu
