# Run `pip install pre-commit -r qa/requirements.txt`, then `pre-commit install`.
# The hooks use that environment, so the linters' versions are pinned in one place.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, clang-format, includes and GPU targets
        entry: python -m qa.lint ruff clang-format includes archs
        language: system
        pass_filenames: false
        stages: [pre-commit]
      - id: mypy
        name: mypy
        entry: python -m qa.lint mypy
        language: system
        pass_filenames: false
        types: [python]
        stages: [pre-push]
