name: Build the distributions

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  dist:
    runs-on: ubuntu-24.04
    # A wheel needs the glibc that it was built on. This image has 2.28, as torch's wheels need.
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 120
    env:
      PYTHON: /opt/python/cp311-cp311/bin/python
      DIST_PLATFORM: manylinux_2_28_x86_64
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check that the tag names the package's version
        if: github.ref_type == 'tag'
        run: |
          version=$("$PYTHON" -c 'import vllm_kvslice; print(vllm_kvslice.__version__)')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but the package's version is $version."
            exit 1
          fi
      # This installs nvcc and torch without torch's dependencies, so the runner's disk is enough.
      - run: make dist
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: dist/
          if-no-files-found: error
