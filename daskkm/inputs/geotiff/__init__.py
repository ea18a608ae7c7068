"""GeoTIFF and COG, through rasterio: pixels are the rows, and bands the features."""
