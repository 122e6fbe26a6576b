# shellcheck shell=bash disable=SC2034,SC2154 # It shares its variables with setup.sh, which is sourced first.
# Builds against PyTorch from pip.

# The oldest, that of the GPU hosts, and the newest.
torch_versions=(2.10.0 2.11.0 2.16.0)
gpu_host_torch=2.11.0
python_versions=(3.10 3.11 3.12 3.13 3.14)

# Sets `packager` to the environment that packs what has been built.
activate_pip() {
  activate_tools
  activate_nvcc
  ensure_environment wheel
  packager=$prefix
  options+=("-DPython_EXECUTABLE=$packager/bin/python")
  pip_options=("${options[@]}")
}

# download_torch VERSION FOLDER
download_torch() {
  "$packager/bin/python" -m pip install --quiet --no-deps --no-compile --root-user-action ignore \
    --target "$2" "torch==$1" || die "pip could not download PyTorch $1; its message is above"
  # Most of its size, and nothing links to it.
  rm -f "$2"/torch/lib/libtorch_cuda*.so
}

# find_torch VERSION|FOLDER: sets `torch` to the folder of that package, which is downloaded if need be.
find_torch() {
  if [[ $1 == */* ]]; then
    torch=$(realpath -e "$1") && [[ -e $torch/version.py ]] || die "$1 is not the folder of PyTorch's package"
    return
  fi
  [[ $1 =~ ^[0-9]+\.[0-9]+(\.[0-9]+)?$ ]] || die "'$1' is neither a version of PyTorch, such as 2.11, nor a folder"
  local place=$cache/torch/$1
  [[ -n ${BASH_REMATCH[1]} ]] || place+=.0
  torch=$place/torch
  once "$place" "downloading PyTorch $1" download_torch "$1" "$place"
}

# choose_torch VERSION|FOLDER PYTHON...: makes build_targets build for it, with a module for each version of Python.
choose_torch() {
  local python headers=()
  find_torch "$1"
  for python in "${@:2}"; do
    ensure_packages "python-$python" "python=$python"
    headers+=("$prefix/include/python$python")
  done
  torch_release=$("$packager/bin/python" "$root/python/wheel/_shardrun/releases.py" "$torch")
  build=${SHARDRUN_BUILD_DIR:-$root/build}/torch-$torch_release
  options=("${pip_options[@]}" "-DSHARDRUN_PYTORCH=$torch" "-DSHARDRUN_PYTHON_HEADERS=$(IFS=';' && echo "${headers[*]}")")
}
