"""The releases of torch that CI covers. Standard library only: set-up uses it too."""

from pathlib import Path

# Set-up, environment.yml and our advice install nothing newer. The package's own requirement has no upper bound, since
# pip would meet one by replacing a user's newer CUDA build, and on Windows the replacement could not use a GPU.
# In a shell command this needs double quotes.
TESTED_TORCH = Path(__file__).with_name("tested_torch.txt").read_text(encoding="ascii").strip()
