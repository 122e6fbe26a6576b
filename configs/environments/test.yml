# What the tests need beside a flavour's PyTorch: their runner, and the references that they compare with.
channels: [conda-forge, nodefaults]
dependencies:
  - pytest=9.1
  - pytest-xdist=3.8
  # 5.17, where its dependencies have been built for the flavour's Python.
  - transformers>=5,<5.18
  - accelerate=1.13
  - sentencepiece=0.2
  - pyarrow=24
  # For datasets, which test.txt names.
  - pandas>=2.1
  - multiprocess=0.70
  - python-xxhash
  - onnx>=1.20,<1.22
  - onnxruntime=1.24
  - onnxscript=0.5
  - lightning=2.6
  - tensorboard=2.20
  - setuptools<81 # TensorBoard imports its pkg_resources.
  - grpcurl=1.9
