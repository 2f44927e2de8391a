paths:
  .github/workflows/distributed.yml:
    ignore:
      # actionlint does not know these two properties of `job` yet.
      - 'property "workflow_(sha|repository)" is not defined in object type'
