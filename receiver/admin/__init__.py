"""The admin listener: the dashboard, `/metrics` and `/push-configs`."""

from receiver.admin.app import create_app

__all__ = ["create_app"]
