#!/usr/bin/env bash
set -euo pipefail

# The code generation that the tests ran with, in place of conda's.
unset CFLAGS CPPFLAGS
export CXXFLAGS="-fmacro-prefix-map=$PREFIX/= -fmacro-prefix-map=$SRC_DIR/="
[[ -n $CCACHE_DIR ]] || export CCACHE_DIR=$SRC_DIR/ccache

read -ra conda_options <<<"$CMAKE_ARGS"
cmake -S "$SRC_DIR" -B build -G Ninja "${conda_options[@]}" -DCMAKE_PREFIX_PATH="$PREFIX" \
  -DCMAKE_INSTALL_PREFIX="$PREFIX" -DPython_EXECUTABLE="$PYTHON" -DSHARDRUN_CUDA="$SHARDRUN_CUDA" -DSHARDRUN_TESTS=OFF
cmake --build build --parallel "${SHARDRUN_JOBS:-$CPU_COUNT}"
cmake --install build
