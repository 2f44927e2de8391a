# What this project supports. `diagdist matrix plan` shows the cells, and `diagdist matrix run` runs them.
os: [ubuntu-24.04, windows-latest, macos-latest]  # GitHub runner labels
python: $python
torch: $torch  # a release such as 2.7.1, a series, a range such as ">=2.7", latest or nightly
checks: default  # what the doctor runs: full, default, none, or a list of checks

# Your own package and tests, run in each cell.
install: $install
$test
apply-fixes: true  # run them with the fixes that the doctor verified in that cell
# needs-ranks: ["tests/distributed"]  # these fail unless several ranks exchange data

# Known failures keep a cell green and stay visible. You are told when one has gone.
expect:
  - {os: windows-*, torch: ">=2.4", cause: libuv-not-built}
  # - {test: "tests/distributed/test_ddp.py::test_join*", torch: "<2.8", error: "has no attribute"}

# exclude:
#   - {os: macos-*, torch: "<2.8", reason: not supported by us}
# include:
#   - {os: ubuntu-24.04, python: "3.12", torch: latest, runs-on: [self-hosted, gpu], gpus: 2}

# setup: sudo apt-get install -y ffmpeg  # before the install
# env: {HF_HUB_OFFLINE: "1"}
# packages: {numpy: ["1.26", "2"]}  # a list makes an axis, also under env
# allow-failure: [{torch: nightly}]
