config-variables: [CPU_RUNNER, CUDA_RUNNER]
paths:
  .github/workflows/*.yml:
    ignore:
      # GitHub added this key after actionlint 1.7.12. test_workflows.py checks its value.
      - 'unexpected key "cache-mode" for "workflow" section'
