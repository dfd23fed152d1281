"""The admin listener: the dashboard, `/metrics`, `/api` and `/push-configs`."""

from receiver.admin.app import create_app, create_dashboard

__all__ = ["create_app", "create_dashboard"]
