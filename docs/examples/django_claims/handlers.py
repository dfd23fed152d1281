"""What `receiver serve` imports. Django must be set up before its models are."""

import os

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
django.setup()

from claims.handlers import app  # noqa: E402, F401
