"""The slash commands. Standard library only, so that a job with a write token installs nothing."""
