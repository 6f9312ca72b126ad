"""From a file's bytes to its pixels, or to a mask's labels."""
