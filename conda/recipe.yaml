# For rattler-build; scripts/package runs it. The versions are those of configs/environments.
context:
  version: 0.1.0
  torch: 2.10.0

package:
  name: shardrun
  version: ${{ version }}

source:
  path: ..

build:
  string: ${{ flavor }}_py${{ python | version_to_buildstring }}_h${{ hash }}_0
  skip: target_platform != "linux-64"
  script:
    file: build.sh
    env:
      SHARDRUN_CUDA: ${{ "ON" if flavor == "cuda" else "OFF" }}
      SHARDRUN_JOBS: ${{ env.get("SHARDRUN_JOBS", default="") }}
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}
  variant:
    # Given both, the solver takes the CUDA package wherever there is a driver.
    down_prioritize_variant: ${{ 0 if flavor == "cuda" else 1 }}
  prefix_detection:
    ignore_binary_files: true

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake
    - ninja
    - ccache
    - pkg-config
    - if: flavor == "cuda"
      then: ${{ compiler("cuda") }}
  host:
    - python
    - libtorch ==${{ torch }} ${{ flavor }}*
    - pytorch ==${{ torch }} ${{ flavor }}*
    - pybind11 3.0.*
    - libgrpc 1.78.*
    - libprotobuf 6.33.*
    - libabseil
    - libboost-headers 1.91.*
    - nlohmann_json 3.12.*
    - cli11 2.7.*
    - fmt 12.1.*
    - yaml-cpp 0.8.*
    - libiconv
    - libutf8proc 2.11.*
    - pcre2 10.47.*
    - libcurl 8.23.*
    - xxhash 0.8.*
    - openssl 3.*
    - zlib 1.3.*
    - libsentencepiece 0.2.*
    - libarrow 24.*
    - libparquet 24.*
    - if: flavor == "cuda"
      then:
        - cuda-version ${{ cuda_compiler_version }}.*
        - cuda-cudart-static
  run:
    - python
    # The engine hooks into the dispatcher and autograd, so it needs the very release that it was built with.
    - libtorch ==${{ torch }} ${{ flavor }}*
    - pytorch ==${{ torch }} ${{ flavor }}*

tests:
  - package_contents:
      bin: [shardrun, shardrun-worker]
      lib: [shardrun]
      include: [shardrun/engine.h]
      files: [lib/cmake/shardrun/shardrun-config.cmake, lib/shardrun/parquet.so]
  - script:
      - shardrun --version | grep -F ${{ version }}
      - python -c "import shardrun"

about:
  summary: Trains models that are too large for one GPU, with ZeRO stages 0 to 3 on LibTorch
  license: Apache-2.0
  license_file: LICENSE
