channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - libtorch=2.10.0=cpu_mkl*
  - pytorch=2.10.0=cpu_mkl*
  # The references that the tests compare with.
  - transformers=5.17
  - accelerate=1.13
