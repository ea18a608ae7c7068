"""Clusters of bounded size. Each has a price, and a row takes the centre with the least distance² + price.

Such labels have the least inertia of all with the same sizes. Here a price is positive where the upper bound
holds rows off, negative where the lower one draws them in, and 0 for a cluster between the two.
"""
