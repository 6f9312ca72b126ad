"""What `fit` learns on frozen features, for each kind of label. Every setting is chosen on the training images."""
