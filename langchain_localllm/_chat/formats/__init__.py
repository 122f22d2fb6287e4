"""What a family's syntax is: the probe, and records of what a probe cannot see."""
