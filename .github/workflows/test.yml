name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      # The newest vLLM's environment alone takes 10 GB, and the oldest has one of its own.
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /opt/hostedtoolcache/CodeQL
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # vLLM brings nvcc, so the runner needs no CUDA toolkit.
      - run: make test
        env:
          # Without this, a missing compiler would skip the kernels and their tests.
          KVSLICE_BUILD_CUDA: "1"
          # Between them, these three compile every branch of the kernels.
          KVSLICE_CUDA_ARCHS: 8.0 9.0 12.0
