# Unsupervised land-cover classes from a multispectral cube.
# To try it: python pipelines/sample_data.py scene demo/scene.zarr
input: ../demo/scene.zarr       # written by xarray; its _FillValue marks missing pixels
variables: reflectance
feature_dim: band
nan_policy: omit                # those pixels get the label -1
standardize: true               # each band counts the same, whatever its range
output: ../demo/land-cover

n_clusters: 5
n_init: 3
seed: 0

resume: true                    # a second run carries on, or finds the result complete
