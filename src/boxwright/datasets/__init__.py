"""Labelled images, read from the files that labelling programs write."""

from boxwright.datasets.dataset import Dataset, Sample
from boxwright.datasets.discover import read_dataset

__all__ = ["Dataset", "Sample", "read_dataset"]
