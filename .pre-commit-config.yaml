# The tools come from the active environment, so that they are the versions that CI uses.
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: mypy, language: system, types: [python], pass_filenames: false }
      - { id: imports, name: import layers, entry: lint-imports, language: system, types: [python], pass_filenames: false }
