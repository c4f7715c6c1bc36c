"""The Model, and all that turns its network's batches into the logits of a whole image."""
