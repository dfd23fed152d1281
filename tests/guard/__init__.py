import os
from unittest import mock

# The SDK reads this once, and warns without it.
with mock.patch.dict(os.environ, OTEL_INSTRUMENTATION_A2A_SDK_ENABLED="false"):
    import a2a.utils.telemetry  # noqa: F401
