"""report.html: one self-contained page about a run. Workers import only ``sample`` and ``maps``."""
