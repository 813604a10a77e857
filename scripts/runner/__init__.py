"""The parts of scripts/test.py: sharing the work between cores, and the newest release's report."""
