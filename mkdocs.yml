site_name: phisdk
theme:
  name: readthedocs
exclude_docs: "*.py"
nav:
  - index.md
  - Using a device:
      - unedited.md
      - pytorch.md
      - pytorch-coverage.md
      - compile.md
      - triton.md
      - cc.md
      - distributed.md
      - tensors.md
      - command.md
      - faults.md
  - Writing a backend:
      - tutorial.md
      - dispatch.md
      - plugin-api.md
      - c-dialect.md
      - compiler.md
      - onnx.md
      - fused-ops.md
      - conformance.md
      - bring-up.md
      - support.md
  - The GPU:
      - gpu.md
      - triton-kernels.md
  - The project:
      - performance.md
      - architecture.md
