"""The bins of the sums in ``accumulators.py``, which its loops share."""

LIMB_BITS = 40  # bin b has the unit 2 ** (40 b - 1060), so sums from 1e-6 to 1e6 share one
NOT_FINITE = 63  # the top bin of a sum that has met infinity or NaN
