# docs/github.md describes this action. The reusable workflow runs each of its cells with it.
name: diagdist
description: Run PyTorch distributed checks and your own tests in this job, and name what broke.
branding:
  icon: activity
  color: orange

inputs:
  command:
    description: cell builds an environment for each cell of this system. doctor examines the job's own.
    default: cell
  cell:
    description: The ids of the cells to run, separated by commas. By default, all of this system's.
  matrix:
    description: The matrix file. By default matrix.yaml if it exists, or else the newest torch.
  os:
    description: This runner's label, in place of the file's.
  python:
    description: Python versions, separated by commas, in place of the file's.
  torch:
    description: torch versions, in quotes and separated by commas, in place of the file's.
  install:
    description: What pip installs before the tests, one on each line, in place of the file's.
  test:
    description: The test command, in place of the file's.
  test-env:
    description: Secret variables for the cell, one NAME=value on each line. The values are hidden in logs and reports.
  checks:
    description: full, default, none, or globs separated by commas, in place of the file's.
  torch-source:
    description: cpu, pypi, conda or the URL of an index.
  interpreter:
    description: For the doctor, the Python to examine. By default, the one on PATH.
  working-directory:
    description: The project's folder, where the matrix file is and the commands run.
    default: .
  comment-on:
    description: The number of an issue or pull request, or OWNER/REPO#NUMBER, on which to keep a comment.
  comment-token:
    description: The token to comment with. Another repository needs one of its own.
    default: ${{ github.token }}
  artifact-prefix:
    description: Keeps the artifacts and comments of two jobs with the same cells apart.
    default: diagdist
  upload:
    description: Whether to upload the reports as an artifact.
    default: "true"

outputs:
  verdict:
    description: pass or fail.
    value: ${{ steps.run.outputs.verdict || 'fail' }}
  failing-cells:
    description: A JSON list of the ids of the red cells.
    value: ${{ steps.run.outputs.failing-cells || '[]' }}
  report:
    description: The path of the redacted report, in JSON.
    value: ${{ steps.run.outputs.report }}

runs:
  using: composite
  steps:
    - name: Let a hosted Mac resolve its own name
      if: runner.os == 'macOS' && runner.environment == 'github-hosted'
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/.github/repair-mac-hostname.sh"
    - name: Look for uv
      id: uv
      shell: bash
      env:
        WANTED: ${{ inputs.command }} ${{ inputs.cell }} ${{ inputs.matrix }} ${{ inputs.python }} ${{ inputs.torch }}
      run: |
        command -v uv >/dev/null || echo "missing=true" >>"$GITHUB_OUTPUT"
        # A cache is never updated, so the month in its key lets `latest` move on.
        echo "key=diagdist-$(date +%Y%m)-$(cksum <<<"$WANTED" | tr -dc 0-9)" >>"$GITHUB_OUTPUT"
    - if: steps.uv.outputs.missing == 'true'
      uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
      with:
        cache-suffix: ${{ steps.uv.outputs.key }}
        prune-cache: false # pruning would drop the wheel of torch
        ignore-nothing-to-cache: true
        ignore-empty-workdir: true
    - name: Install diagdist
      id: install
      shell: bash
      run: |
        source "$GITHUB_ACTION_PATH/.github/install.sh" "$GITHUB_ACTION_PATH"
        echo "python=$python" >>"$GITHUB_OUTPUT"
    - name: Run diagdist
      id: run
      shell: bash
      env:
        DIAGDIST_PYTHON: ${{ steps.install.outputs.python }}
        DIAGDIST_INPUT_COMMAND: ${{ inputs.command }}
        DIAGDIST_INPUT_CELL: ${{ inputs.cell }}
        DIAGDIST_INPUT_MATRIX: ${{ inputs.matrix }}
        DIAGDIST_INPUT_OS: ${{ inputs.os }}
        DIAGDIST_INPUT_PYTHON: ${{ inputs.python }}
        DIAGDIST_INPUT_TORCH: ${{ inputs.torch }}
        DIAGDIST_INPUT_INSTALL: ${{ inputs.install }}
        DIAGDIST_INPUT_TEST: ${{ inputs.test }}
        DIAGDIST_INPUT_TEST_ENV: ${{ inputs.test-env }}
        DIAGDIST_INPUT_CHECKS: ${{ inputs.checks }}
        DIAGDIST_INPUT_INTERPRETER: ${{ inputs.interpreter }}
        DIAGDIST_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        DIAGDIST_INPUT_ARTIFACT_PREFIX: ${{ inputs.artifact-prefix }}
        DIAGDIST_INPUT_ATTEMPT: ${{ github.run_attempt }}
        DIAGDIST_INPUT_TORCH_SOURCE: ${{ inputs.torch-source }}
      run: |
        export DIAGDIST_TORCH_SOURCE=${DIAGDIST_INPUT_TORCH_SOURCE:-${DIAGDIST_TORCH_SOURCE:-}}
        "$DIAGDIST_PYTHON" -I -m diagdist.github run "$RUNNER_TEMP"
    - if: always() && inputs.upload == 'true' && steps.run.outputs.artifact-name != ''
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: ${{ steps.run.outputs.artifact-name }}
        path: ${{ steps.run.outputs.artifact-paths }}
        overwrite: true
    - name: Comment
      if: ${{ !cancelled() && inputs.comment-on != '' && steps.run.outputs.report != '' }}
      shell: bash
      env:
        DIAGDIST_PYTHON: ${{ steps.install.outputs.python }}
        REPORT: ${{ steps.run.outputs.report }}
        GITHUB_TOKEN: ${{ inputs.comment-token }}
        DIAGDIST_INPUT_COMMENT_ON: ${{ inputs.comment-on }}
        DIAGDIST_INPUT_COMMENT_KEY: ${{ steps.run.outputs.comment-key }}
      run: '"$DIAGDIST_PYTHON" -I -m diagdist.github comment "$REPORT"'
