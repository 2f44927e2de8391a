# The same checks as `nox -s lint`, without those on the workflows.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: [ruff]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: [ruff]
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: python
        additional_dependencies:
          [backports.zstd, charset-normalizer, hypothesis, mypy, nox, packaging, pytest, rich, types-psutil, types-PyYAML]
        files: ^diagdist/
        pass_filenames: false
