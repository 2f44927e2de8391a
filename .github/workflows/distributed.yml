# Run diagdist over an OS x Python x torch matrix. docs/github.md describes it.
name: distributed # zizmor: ignore[excessive-permissions]

on:
  workflow_call:
    inputs:
      matrix:
        description: The matrix file. By default matrix.yaml if it exists, or else the newest torch on three systems.
        type: string
      os:
        description: Runner labels, separated by commas, in place of the file's.
        type: string
      python:
        description: Python versions, separated by commas, in place of the file's.
        type: string
      torch:
        description: torch versions, in quotes and separated by commas, in place of the file's.
        type: string
      install:
        description: What pip installs before the tests, one on each line, in place of the file's.
        type: string
      test:
        description: The test command, in place of the file's.
        type: string
      checks:
        description: full, default, none, or globs separated by commas, in place of the file's.
        type: string
      working-directory:
        description: The project's folder, where the matrix file is and the commands run.
        type: string
        default: .
      container:
        description: The image in which the Linux cells run. It needs bash.
        type: string
      container-options:
        description: Options for that container, such as --gpus all or --shm-size 2g.
        type: string
      torch-source:
        description: cpu, pypi, conda or the URL of an index.
        type: string
      comment-on:
        description: The number of an issue or pull request, or OWNER/REPO#NUMBER, on which to keep a comment.
        type: string
      open-issue:
        description: In a scheduled run, keep one issue open for as long as the run is red.
        type: boolean
        default: false
      artifact-prefix:
        description: Keeps the artifacts and comments of two calls in one run apart.
        type: string
        default: diagdist
      diagdist-repository:
        description: Where diagdist comes from. By default, this workflow's own repository.
        type: string
      diagdist-ref:
        description: Which diagdist. By default, this workflow's own commit.
        type: string
    secrets:
      comment-token:
        description: The token to comment with, in place of the run's own. Another repository needs one.
        required: false
      test-env:
        description: Secret variables for the cells, one NAME=value on each line.
        required: false
      diagdist-token:
        description: A token that may read diagdist's repository, if that is private.
        required: false
    outputs:
      verdict:
        description: pass or fail.
        value: ${{ jobs.gather.outputs.verdict }}
      failing-cells:
        description: A JSON list of the ids of the red cells.
        value: ${{ jobs.gather.outputs.failing-cells }}

# There are no permissions here or on gather, on purpose: asking for more than the caller
# grants stops the whole run at its start, and gather needs whatever the caller grants to comment.

defaults:
  run:
    shell: bash

env:
  DIAGDIST_INPUT_MATRIX: ${{ inputs.matrix }}
  DIAGDIST_INPUT_OS: ${{ inputs.os }}
  DIAGDIST_INPUT_PYTHON: ${{ inputs.python }}
  DIAGDIST_INPUT_TORCH: ${{ inputs.torch }}
  DIAGDIST_INPUT_INSTALL: ${{ inputs.install }}
  DIAGDIST_INPUT_TEST: ${{ inputs.test }}
  DIAGDIST_INPUT_ARTIFACT_PREFIX: ${{ inputs.artifact-prefix }}
  DIAGDIST_INPUT_CHECKS: ${{ inputs.checks }}
  DIAGDIST_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
  # So the cells leave the annotations to the gather job. act hides any name with INPUT_ from an action.
  DIAGDIST_GATHERED: "true"

jobs:
  plan:
    name: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      problem: ${{ steps.plan.outputs.problem }}
      repository: ${{ steps.own.outputs.repository }}
      ref: ${{ steps.own.outputs.ref }}
    steps:
      - name: Find this workflow's own commit
        id: own
        env:
          REPOSITORY: ${{ inputs.diagdist-repository || job.workflow_repository }}
          REF: ${{ inputs.diagdist-ref || job.workflow_sha }}
        run: |
          # With an empty value, checkout would take the caller's code for diagdist.
          if [[ ! $REPOSITORY =~ ^[[:alnum:]_.-]+/[[:alnum:]_.-]+$ || ! $REF =~ ^[[:alnum:]_./+-]+$ ]]; then
            echo "::error::Set the inputs diagdist-repository and diagdist-ref: this runner does not name them."
            exit 1
          fi
          printf 'repository=%s\nref=%s\n' "$REPOSITORY" "$REF" >>"$GITHUB_OUTPUT"
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ steps.own.outputs.repository }}
          ref: ${{ steps.own.outputs.ref }}
          token: ${{ secrets.diagdist-token || github.token }}
          path: .diagdist-tool
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.12"
      - name: Plan
        id: plan
        run: |
          source .diagdist-tool/.github/install.sh ./.diagdist-tool
          "$python" -I -m diagdist.github plan

  cell:
    name: ${{ matrix.id }}
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix || '{"include":[{"id":"none","os":"ubuntu-24.04"}]}') }}
    runs-on: ${{ matrix.runs-on || matrix.os }}
    container:
      image: ${{ startsWith(matrix.os, 'ubuntu') && inputs.container || '' }} # zizmor: ignore[unpinned-images]
      options: ${{ inputs.container-options }}
    continue-on-error: ${{ matrix.allow-failure || false }}
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ needs.plan.outputs.repository }}
          ref: ${{ needs.plan.outputs.ref }}
          token: ${{ secrets.diagdist-token || github.token }}
          path: .diagdist-tool
          persist-credentials: false
      - name: Run the cell
        uses: ./.diagdist-tool # zizmor: ignore[self-repository]
        with:
          cell: ${{ matrix.id }}
          matrix: ${{ inputs.matrix }}
          os: ${{ inputs.os }}
          python: ${{ inputs.python }}
          torch: ${{ inputs.torch }}
          install: ${{ inputs.install }}
          test: ${{ inputs.test }}
          test-env: ${{ secrets.test-env }}
          checks: ${{ inputs.checks }}
          torch-source: ${{ inputs.torch-source }}
          working-directory: ${{ inputs.working-directory }}
          artifact-prefix: ${{ inputs.artifact-prefix }}
          comment-token: ""

  gather: # zizmor: ignore[excessive-permissions]
    name: gather
    needs: [plan, cell]
    # After a cancellation it would replace the last comment with a grid of cells that never ran.
    if: ${{ !cancelled() && needs.plan.outputs.ref != '' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    outputs:
      verdict: ${{ steps.gather.outputs.verdict || 'fail' }}
      failing-cells: ${{ steps.gather.outputs.failing-cells || '[]' }}
    steps:
      # This job has the token, so it never checks out or runs the caller's code.
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ needs.plan.outputs.repository }}
          ref: ${{ needs.plan.outputs.ref }}
          token: ${{ secrets.diagdist-token || github.token }}
          path: .diagdist-tool
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.12"
      - name: Install diagdist
        id: install
        run: |
          source .diagdist-tool/.github/install.sh ./.diagdist-tool
          echo "python=$python" >>"$GITHUB_OUTPUT"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        continue-on-error: true # the next step names each cell that has no report
        with:
          pattern: ${{ inputs.artifact-prefix }}--*
          path: ${{ runner.temp }}/reports
      - name: Gather
        id: gather
        env:
          PYTHON: ${{ steps.install.outputs.python }}
          GITHUB_TOKEN: ${{ (inputs.comment-on != '' || inputs.open-issue) && (secrets.comment-token || github.token) || '' }}
          DIAGDIST_INPUT_COMMENT_ON: ${{ inputs.comment-on }}
          DIAGDIST_INPUT_OPEN_ISSUE: ${{ inputs.open-issue }}
          DIAGDIST_INPUT_PLAN: ${{ needs.plan.outputs.matrix }}
          DIAGDIST_INPUT_PROBLEM: ${{ needs.plan.outputs.problem }}
          DIAGDIST_INPUT_CELLS_RESULT: ${{ needs.cell.result }}
        run: '"$PYTHON" -I -m diagdist.github gather "$RUNNER_TEMP/reports"'
