from rmm import mr  # noqa: F401
