"""Turn off the telemetry of dependencies, unless the user's environment turns it on."""

import os

_OFF = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "WANDB_ERROR_REPORTING": "false",
}


def turn_telemetry_off() -> None:
    """Call before the libraries are imported. Child processes inherit it."""
    for name, value in _OFF.items():
        os.environ.setdefault(name, value)
