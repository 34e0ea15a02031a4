name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        env: [lint, types, docs, wheel, py311-core, plugin-cpu, plugin-sim, plugin-cc, plugin-gpu,
              plugin-opencl, plugin-opencl-groups, plugin-onnxruntime, tests, oldest, opdb, slow,
              libraries]
        include:
          - { python: "3.12", env: py312-core }
          - { python: "3.13", env: py313-core }
          - { python: "3.13", env: newest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install -y pocl-opencl-icd
      - run: pip install tox
      - run: tox run -e ${{ matrix.env }}
