# Apart from the build environments, whose libraries would hold clang-tools at an old version.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-tools=22.1
  # Its own headers, for sources with SIMD intrinsics.
  - clang-22=22.1
  - ruff=0.16
  - mypy=1.20
  - shellcheck=0.11
