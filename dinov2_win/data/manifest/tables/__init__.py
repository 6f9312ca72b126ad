"""Reading a table that names images: its rows (rows.py), its files (table.py), and what its other columns say."""
