"""Reading and writing backbones and checkpoints. Nothing here runs code from a file."""
