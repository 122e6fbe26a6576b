channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - libtorch=2.10.0=cpu_mkl*
  - pytorch=2.10.0=cpu_mkl*
  # The references that the tests compare with.
  - transformers=5.17
  - accelerate=1.13
  - sentencepiece=0.2
  - pyarrow-core=24
  - onnxruntime=1.24
  - onnxscript=0.5
  - lightning=2.6
  - tensorboard=2.20
  - setuptools<81 # TensorBoard imports its pkg_resources.
  - grpcurl=1.9
