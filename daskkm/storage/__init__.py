"""See ``daskkm.outputs.earlier``."""
