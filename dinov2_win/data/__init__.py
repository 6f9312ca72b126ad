"""From image files to batches.

datasets/ opens a dataset, which is only an index of its images. For each micro-batch, loader.py asks sampler.py which
images come next. A worker process decodes them and cuts their crops (multi_crop.py), and the training device augments
those. views.py is the recipe that both follow. For evaluation, preprocessing.py makes one plain view of each image.

Only the modules that make training crops import torch, so that the workers of an evaluation start quickly.
"""
