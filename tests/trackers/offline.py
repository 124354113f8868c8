"""The variables that keep the trackers' clients from reporting to anyone. Every test has them."""

OFFLINE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",  # W&B's monitor would ask a cloud's metadata service.
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}
