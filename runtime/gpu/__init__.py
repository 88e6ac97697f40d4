"""The runtime on a GPU: from a frame to its boxes on one stream."""
