"""Hydra configuration groups, found through `pkg://lfmmi_plugin.configs`."""
