"""Run folders, presets and config files."""
