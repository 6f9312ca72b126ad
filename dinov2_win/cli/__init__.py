"""What the commands share. Nothing here imports torch: mistakes are reported at once, and the launcher stays small."""
