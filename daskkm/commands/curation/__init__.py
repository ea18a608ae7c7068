"""The commands over ``daskkm.curation``."""
