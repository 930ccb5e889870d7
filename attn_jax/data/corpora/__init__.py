"""Data that is not the user's own: Multi30k, our generated grammar, and TensorFlow Datasets."""
