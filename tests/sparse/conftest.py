from tests.product.conftest import command  # noqa: F401
