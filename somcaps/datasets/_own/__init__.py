"""The readers of the user's own images. Other packages use them through `somcaps.datasets.own`."""
