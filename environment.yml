# conda env create -f environment.yml && conda activate moelab && make reproduce PYTHON=python
name: moelab
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - make
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
