# shellcheck shell=bash
# Sourced by the entry points: creates environments and builds, with progress on stderr.

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.." && pwd)
cache=${SHARDRUN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/shardrun}
# shellcheck disable=SC2034 # For the scripts that build and install the package.
channel=${SHARDRUN_BUILD_DIR:-$root/build}/channel

say() { printf 'shardrun: %s\n' "$*" >&2; }

die() {
  say "$*"
  exit 2
}

choose_flavor() {
  if [[ -n ${SHARDRUN_FLAVOR:-} ]]; then
    flavor=$SHARDRUN_FLAVOR
  elif [[ -e /proc/driver/nvidia/version || -e /usr/lib/wsl/lib/libcuda.so.1 ]]; then
    flavor=cuda
  else
    flavor=cpu
  fi
  [[ $flavor == cpu || $flavor == cuda ]] || die "SHARDRUN_FLAVOR is '$flavor'; use cpu or cuda"
  build=${SHARDRUN_BUILD_DIR:-$root/build}/$flavor${SHARDRUN_SANITIZER:+-$SHARDRUN_SANITIZER}
}

# conda_create PREFIX ARGUMENT...
conda_create() {
  local tool
  tool=$(type -P micromamba mamba conda | head -n 1) || true
  tool=${tool:-${MAMBA_EXE:-${CONDA_EXE:-}}}
  [[ -n $tool ]] || die "found no micromamba, mamba or conda on PATH; install one of them and run this again"
  # The override lets the CUDA flavour install on a host without a driver. Python compiles what it imports.
  CONDA_OVERRIDE_CUDA=12.9 MAMBA_COMPILE_PYC=false "$tool" create --yes --quiet --prefix "$1" --override-channels \
    "${@:2}" >&2 </dev/null || die "$tool could not create the environment; its message is above"
}

# once FOLDER MESSAGE COMMAND...: has the command fill the folder, unless some process has done so before.
once() {
  [[ -e $1/.complete ]] && return
  mkdir -p "${1%/*}"
  (
    flock 9
    [[ -e $1/.complete ]] && exit
    say "$2 (once)"
    rm -rf "$1"
    "${@:3}" >&2
    touch "$1/.complete"
  ) 9>"$1.lock"
}

# locate_packages NAME SPEC...: sets `prefix` to the place of an environment with those packages.
# The path holds a hash of them, so checkouts share an environment only when they agree on it.
locate_packages() {
  prefix=$cache/envs/$1-$(printf '  - %s\n' "${@:2}" | sha256sum | cut -c1-10)
}

# ensure_packages NAME SPEC...: also creates it.
ensure_packages() {
  locate_packages "$@"
  once "$prefix" "creating the environment in $prefix" conda_create "$prefix" --channel conda-forge "${@:2}"
}

# with_environment FUNCTION NAME...: calls one of those two for the packages of each configs/environments/NAME.yml.
with_environment() {
  local action=$1 name specs=()
  shift
  # The three tools merge several YAML files differently, but all take specs as arguments.
  for name in "$@"; do
    mapfile -t -O "${#specs[@]}" specs < <(sed -n 's/^  - //p' "$root/configs/environments/$name.yml")
  done
  "$action" "$(IFS=- && echo "$*")" "${specs[@]}"
}

ensure_environment() { with_environment ensure_packages "$@"; }

# pip_install REQUIREMENTS FOLDER: installs into the environment at `prefix`. The folder only records that.
pip_install() {
  "$prefix/bin/python" -m pip install --quiet --no-deps --root-user-action ignore --requirement "$1" ||
    die "pip could not install $1; its message is above"
  mkdir "$2"
}

# Sets `tools` to the environment with the compilers, and `options` to what CMake needs to use them.
activate_tools() {
  ensure_environment build
  tools=$prefix
  export PATH=$tools/bin:$PATH CMAKE_PREFIX_PATH=$tools PKG_CONFIG_PATH=$tools/lib/pkgconfig PYTHONNOUSERSITE=1
  export CC=$tools/bin/x86_64-conda-linux-gnu-gcc CXX=$tools/bin/x86_64-conda-linux-gnu-g++
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  # Flags from another active environment would point at its libraries.
  unset CFLAGS CXXFLAGS CPPFLAGS LDFLAGS
  options=(--toolchain "$root/cmake/environment.cmake" "-DSHARDRUN_TOOLS=$tools"
    "-DSHARDRUN_HEADER_CACHE=$cache/headers" "-DSHARDRUN_SANITIZER=${SHARDRUN_SANITIZER:-}")
}

activate_nvcc() {
  ensure_environment nvcc
  export PATH=$PATH:$prefix/bin
  options+=(-DSHARDRUN_CUDA=ON "-DCMAKE_CUDA_COMPILER=$prefix/bin/nvcc" "-DCMAKE_CUDA_HOST_COMPILER=$CXX")
}

# All that it takes to build this flavour.
activate_build() {
  choose_flavor
  activate_tools
  [[ $flavor == cpu ]] || activate_nvcc
  ensure_environment "$flavor"
  CMAKE_PREFIX_PATH+=:$prefix
  options+=("-DPython_EXECUTABLE=$prefix/bin/python")
}

# The same, with the build and the tests' Python at hand.
activate() {
  activate_build
  ensure_environment "$flavor" test
  local requirements=$root/configs/environments/test.txt record
  record=$prefix/pip-$(sha256sum <"$requirements" | cut -c1-10)
  once "$record" "installing the tests' packages from pip" pip_install "$requirements" "$record"
  export PATH=$build/bin:$prefix/bin:$PATH CONDA_PREFIX=$prefix SHARDRUN_PYTHON=${SHARDRUN_PYTHON:-$prefix/bin/python}
  export PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH}
}

configure() {
  say "configuring $build"
  rm -rf "$build/CMakeCache.txt" "$build/CMakeFiles"
  cmake -S "$root" -B "$build" -G Ninja "${options[@]}" >"$build/configure.log" 2>&1 || {
    cat "$build/configure.log" >&2
    die "CMake failed"
  }
  echo "${options[*]}" >"$build/.configured"
}

# build_targets TARGET...: silent when there is nothing to do.
build_targets() {
  mkdir -p "$build"
  (
    flock 9
    [[ -e $build/.configured && $(<"$build/.configured") == "${options[*]}" ]] || configure
    [[ $(ninja -C "$build" -n "$@" 2>&1) == *"no work to do"* ]] && exit
    say "building"
    ninja -C "$build" -j "${SHARDRUN_JOBS:-$(nproc)}" "$@" >&2 || die "the build failed"
  ) 9>"$build/.lock"
}
