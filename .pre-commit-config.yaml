# What .ci/run checks, with the tools of the active environment: pip install -e ".[dev]" && pre-commit install
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff check, entry: ruff check, language: system, types: [python] }
      - { id: format, name: ruff format, entry: ruff format --check, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: mypy, language: system, types: [python], pass_filenames: false }
      - { id: pytest, name: pytest, entry: pytest -n 2, language: system, pass_filenames: false, stages: [pre-push] }
