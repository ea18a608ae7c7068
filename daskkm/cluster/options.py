"""What all kinds of cluster ask of Dask."""

from __future__ import annotations

import logging
from typing import Any

from daskkm.config import ClusterConfig

LOOPBACK = "127.0.0.1"
# Pages that only show things. Dask's proxy and its API, which a site may have turned on, are left out.
_DASHBOARD_ROUTES = ("scheduler.prometheus", "scheduler.info", "scheduler.json", "health", "statics")


def scheduler_routes(config: ClusterConfig) -> list[str]:
    """Dask's HTTP ports ask for no certificate and cannot be turned off, so by default they serve nothing."""
    return [f"distributed.http.{name}" for name in _DASHBOARD_ROUTES if config.dashboard is not None]


def scheduler_options(config: ClusterConfig) -> dict[str, Any]:
    # With no address Dask still serves HTTP, on port 8787 of every interface.
    address = config.dashboard or "0"
    return {
        "dashboard": config.dashboard is not None,
        "dashboard_address": address if address.rpartition(":")[0] else f"{LOOPBACK}:{address.lstrip(':')}",
        "worker_ttl": config.worker_ttl or 60.0,
    }


def log_level(config: ClusterConfig) -> int:
    """By default, nothing: errors reach the caller as exceptions."""
    return (
        logging.getLevelNamesMapping()[config.log_level.upper()] if config.log_level else logging.CRITICAL + 1
    )
