"""Cluster the pixels of a photograph as an xarray cube, and save it in the colours of the centres."""

import argparse

import numpy as np
import xarray as xr
from PIL import Image
from sklearn.datasets import load_sample_image

from daskkm import KMeans

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", help="by default, a photograph that ships with scikit-learn")
parser.add_argument("-k", type=int, default=8)
parser.add_argument("-o", "--output", default="clustered.png")
arguments = parser.parse_args()

pixels = Image.open(arguments.image).convert("RGB") if arguments.image else load_sample_image("china.jpg")
cube = xr.DataArray(np.asarray(pixels), dims=("y", "x", "channel"))

# The dimension called "channel" holds the features, and the labels come back as a (y, x) DataArray.
model = KMeans(arguments.k, random_state=0).fit(cube)
palette = model.cluster_centers_.round().astype(np.uint8)
Image.fromarray(palette[model.labels_.values]).save(arguments.output)

print(f"labels: {dict(model.labels_.sizes)}")
for color, size in zip(palette, model.cluster_sizes_, strict=True):
    print(f"#{color.tobytes().hex()}  {size / model.labels_.size:6.1%}")
print(f"Wrote {arguments.output}")
