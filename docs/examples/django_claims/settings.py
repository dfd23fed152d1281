"""For this machine only: the example has no sign-in and no CSRF protection."""

import os

SECRET_KEY = "example"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
INSTALLED_APPS = ["claims"]
ROOT_URLCONF = "claims.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

# Django and the ledger both read PGHOST, PGUSER and the like. The tests also run without them.
if name := os.environ.get("PGDATABASE"):
    DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": name}}
else:
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "claims.db"}}
