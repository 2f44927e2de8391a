os: [ubuntu-24.04, windows-latest]
python: "3.11"
torch: "2.13"
expect: {os: windows-*, cause: libuv-not-built}
install: pytest
test: pytest tests
