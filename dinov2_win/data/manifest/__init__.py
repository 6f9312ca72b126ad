"""Deciding what each file is: its label, mask, group and split, or why it is left out. Nothing here imports torch.

`reading.read_manifest` is the one way in. It lists each source (sources.py), takes labels from the folders (layout.py)
or a table (tables/), pairs masks (masks.py), finds groups (groups.py), and settles the splits (splitting.py).
account.py tells the user what came of it, and csv_file.py writes that as a table which is valid `--data`.
"""
