"""What stands behind Hydra's launcher, which is in `hydra_plugins.runward_launcher`."""
