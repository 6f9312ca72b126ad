"""Reading and writing backbones and checkpoints. Nothing here runs code from a file.

Start with `reading.read_weights` and `writing.export`. Both work with `backbone.BackboneWeights`.
"""
