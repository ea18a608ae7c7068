# Unsupervised land-cover classes from a multispectral GeoTIFF.
# To try it: python pipelines/sample_data.py scene demo/scene.tif
input: ../demo/scene.tif        # its no-data value marks missing pixels
nan_policy: omit                # those pixels get no class
standardize: true               # each band counts the same, whatever its range
output: ../demo/land-cover
label_format: geotiff           # labels.tif, on the scene's grid

n_clusters: 5
n_init: 3
seed: 0

resume: true                    # a second run carries on, or finds the result complete
