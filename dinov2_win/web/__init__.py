"""The page: a thin client of the jobs. It turns forms into requests, and shows what those have written.

`server.py` starts it, `guard.py` decides whom it answers, and `views/` has a module for each screen.
"""
