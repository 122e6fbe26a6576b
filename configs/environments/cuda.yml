channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - libtorch=2.10.0=cuda129_mkl*
  - pytorch=2.10.0=cuda129_mkl*
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - libcusparse-dev
  - libcusolver-dev
  - nccl
  - transformers=5
