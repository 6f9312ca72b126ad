# conda env create -f environment.yml, from the checkout.
# Torch comes from pip. For NVIDIA cards on Windows, `dinov2-win doctor` then prints the command for the CUDA build.
name: dinov2_win
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r dinov2_win/system/tested_torch.txt
      - -e .
