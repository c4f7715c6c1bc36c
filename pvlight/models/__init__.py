"""The segmenter, its loss, test-time augmentation and tiled prediction."""
