# The releases on both sides of the failures that diagdist was built for, and the newest.
os: [ubuntu-24.04, windows-latest, macos-latest]
python: ["3.12"]
torch: ["2.3.1", "2.4.1", "2.13", latest]

include:
  - {os: ubuntu-24.04, python: "3.9", torch: ["1.9.0", "1.9.1"]}
  - {os: ubuntu-24.04, python: "3.8", torch: "1.13.1"}
  - {os: [ubuntu-24.04, windows-latest], python: "3.10", torch: "1.13.0"}
  - {os: windows-latest, python: "3.10", torch: ["1.13.1", "2.4.0", "2.8.0", "2.14.1"]}

expect:
  - {python: "3.12", torch: "2.3.1", cause: python312-c10d-segfault, reason: measured on Linux; not measured elsewhere}
  - {torch: "1.9.0", cause: tcp-init-agent-port, reason: measured}
  - {os: windows-*, torch: "1.13.0", cause: windows-signal-missing, reason: measured under Wine}
  - {os: windows-*, torch: "2.4.0", cause: windows-dll-missing, reason: measured under Wine}
  - {os: windows-*, torch: "2.8", cause: gloo-unsupported-device, reason: measured under Wine}
  - os: windows-*
    torch: ">=2.4"
    cause: libuv-not-built
    reason: measured under Wine on 2.4.0, 2.8.0 and 2.14.1; not measured on 2.4.1, 2.13 or later than 2.14.1
